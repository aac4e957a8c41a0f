"""Saving, resuming and exporting a model that would not fit twice."""

import ctypes
import platform
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import EVERY, ROOT, TABLE, assert_same, read_run, run
from ranks import run_main

from fourways import files
from fourways.checkpoints import loading
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.job import memory

GPT = ["--model", "gpt:6,256", "--dataset", "text", "--data-dir", ROOT / "LICENSE", "--seq-length", 4]
GPT += ["--batch-size", 4, "--optimizer", "adamw", "--device", "cpu", "--threads", 1]


class Private(memory.Tensors):
    def follows(self, tensor):
        return super().follows(tensor) and tensor.untyped_storage().resizable()  # unlike a mapped file


def most_extra_bytes(strategy, *flags):
    """The most that each call holds beyond the model and the state, and the longest pickle of the run."""
    extra, pickles = [], []

    def counted(function):
        def call(first, *args):
            trainee = getattr(first, "trainee", first)
            with Private([*trainee.model.parameters(), *trainee.optimizer_state()]) as counter:
                before = counter.live
                function(first, *args)
            extra.append(counter.peak - max(before, counter.live))

        return call

    def pickled(*args, original=dist.distributed_c10d._object_to_tensor):
        pickles.append(len((result := original(*args))[0]))
        return result

    def pickled_by_a_class(data, original=torch.frombuffer, **options):
        pickles.append(len(data))
        return original(data, **options)

    for owner, name in (Checkpoints, "save"), (loading, "resume"), (Checkpoints, "save_weights"):
        mock.patch.object(owner, name, counted(getattr(owner, name))).start()
    mock.patch.object(torch, "frombuffer", pickled_by_a_class).start()
    mock.patch.object(dist.distributed_c10d, "_object_to_tensor", pickled).start()
    run_main(strategy, *flags)
    return extra, max(pickles)


@EVERY
def test_no_rank_holds_or_pickles_much_of_a_checkpoint(ranks, train, tmp_path, strategy):
    flags = [*GPT, *{"pipeline": ["--balance", "7,7"]}.get(strategy, [])]
    train(strategy, 2, "run", *flags, "--max-steps", 1)
    found = ranks(2)(
        most_extra_bytes, strategy, *flags, "--max-steps", 2, "--resume", "--out", tmp_path / "run"
    )
    size = (tmp_path / "run/checkpoints/step-000000002.pt").stat().st_size
    for extra, longest_pickle in found:
        assert len(extra) >= 3 and max(extra) < size / 10 and longest_pickle < 100_000
    assert_same(
        read_run(tmp_path / "run").weights, train(strategy, 2, "whole", *flags, "--max-steps", 2).weights
    )


def heap_grows():
    """Whether tensors for which the heap has no room extend it. They are never written, so they are free."""
    sbrk = ctypes.CDLL(None).sbrk
    sbrk.restype = ctypes.c_size_t
    before = sbrk(0)
    held = [torch.empty(30 << 20, dtype=torch.uint8) for _ in range(100)]
    return sbrk(0) - before >= held[0].nbytes


def heap_growth_in_and_after_saves(*flags):
    found = []
    mock.patch("fourways.checkpoints.checkpoints.write", lambda *_: found.append(heap_grows())).start()
    run_main("dgc", *flags)
    return *found, heap_grows()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_the_temporaries_of_a_save_cannot_add_up_in_the_heap(ranks, tmp_path):
    """A fragmented heap can grow by every tensor that a save passes on, as `bench.saving` shows for DGC."""
    ranks(1).close()  # for a heap that no other test has used
    found = ranks(1)(heap_growth_in_and_after_saves, *GPT, "--max-steps", 1, "--out", tmp_path)
    assert found == [(False, True)]


FULL_DISK = """
import os, shutil, sys, train_oss
disk, *flags = sys.argv[1:]
flags += ["--out", disk + "/run", "--resume", "--save-every", "1"]
train_oss.main([*flags, "--max-steps", "1"])
for free in 1, 20:  # MB: too few for the scratch files, and then for the checkpoint
    with open(disk + "/other", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - free * 10**6)
    try:
        train_oss.main([*flags, "--max-steps", "3"])
    except SystemExit as error:
        print(error, os.listdir(disk + "/run/checkpoints"))
os.remove(disk + "/other")
train_oss.main([*flags, "--max-steps", "3"])
"""


def test_a_full_disk_is_a_short_error_and_the_last_checkpoint_stays(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=200m none "$0" && exec "$@"', tmp_path]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespaces")
    code, output = run(
        [*mount, sys.executable, "-c", FULL_DISK, tmp_path, *GPT, "--model", "gpt:2,256"], cwd=ROOT
    )
    errors = [line for line in output.splitlines() if line.startswith("error: cannot write")]
    assert code == 0 and len(errors) == 2 and output.count("at step 1") == 3, output
    assert all("No space left" in line and line.endswith("['step-000000001.pt']") for line in errors)
    assert "step-000000002.pt (" in errors[1] and "step-" not in errors[0].partition("(")[0]


def slow_save(out):
    def slowly(path, write):
        if path.name.startswith("step-"):
            assert (out / "model.pt").exists(), "the weights come first"
            time.sleep(5)
        files.write_atomically(path, write)

    mock.patch("fourways.checkpoints.checkpoints.write_atomically", slowly).start()
    return run_main("oss", *TABLE, "--max-steps", 1, "--timeout", 4, "--out", out)


def test_a_save_may_outlast_the_timeout(ranks, tmp_path):
    ranks(2)(slow_save, tmp_path)
    assert read_run(tmp_path).result["steps"] == 1


def peak_with_a_greedy_save(out, megabytes):
    def greedy(*arguments, save=Checkpoints.save):
        torch.ones(megabytes * 10**6, dtype=torch.uint8)
        save(*arguments)

    mock.patch.object(Checkpoints, "save", greedy).start()
    run_main("ddp", *TABLE, "--max-steps", 4, "--save-every", 1, "--out", out)
    return read_run(out).result["peak_memory_bytes"]


def test_the_reported_peak_is_that_of_the_steps(ranks, tmp_path):
    ranks(1).close()  # for a heap that no other test has used
    (plain,), (greedy,) = (ranks(1)(peak_with_a_greedy_save, tmp_path / str(n), n) for n in (0, 200))
    assert greedy < plain + 100e6


def resume_under_a_cap(flags, room):
    """The cap counts private mappings, as Linux's own limit does. Each rank keeps a part of the state."""
    in_use = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    load = torch.load

    def capped(*args, **options):
        before = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + room, before[1]))
        try:
            return load(*args, **options)
        except RuntimeError as error:
            refused.append(str(error))
            raise
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    refused = []
    mock.patch.object(torch, "load", capped).start()
    run_main(*flags)
    return refused


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("strategy", ["ddp", "oss"])
def test_a_checkpoint_that_cannot_be_mapped_privately_resumes_and_stays_as_it_was(ranks, train, strategy):
    first = train(strategy, 2, "run", *GPT, "--max-steps", 1)
    (path,) = first.out.glob("checkpoints/*.pt")
    before = path.read_bytes()
    flags = [strategy, *GPT, "--max-steps", 2, "--resume", "--out", first.out]
    (refused,), _ = ranks(2)(resume_under_a_cap, flags, len(before) // 2)
    assert "Cannot allocate memory" in refused and path.read_bytes() == before
    assert_same(read_run(first.out).weights, train(strategy, 2, "whole", *GPT, "--max-steps", 2).weights)


def save_without_shared_mappings(*flags):
    mock.patch.object(torch, "from_file", side_effect=RuntimeError("unable to mmap: No such device")).start()
    run_main("oss", *flags)
    return torch.from_file.called


def test_a_folder_that_allows_no_shared_mapping_gets_its_checkpoint(ranks, tmp_path):
    assert ranks(2)(save_without_shared_mappings, *GPT, "--max-steps", 1, "--out", tmp_path)[0]
    saved = torch.load(tmp_path / "checkpoints" / "step-000000001.pt", weights_only=True)
    assert_same(saved["model"], read_run(tmp_path).weights)
