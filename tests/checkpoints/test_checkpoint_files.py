"""Checkpoints on disk: damaged or unwritable."""

import errno
import os
import signal
import stat
import sys
from unittest import mock

import pytest
import torch
from jobs import NOISY, ROOT, assert_same, run
from ranks import refusal

import common


def test_three_are_kept_and_a_damaged_one_is_passed_over(train, ranks):
    whole = train("oss", 2, "run", *NOISY, "--save-every", 2)
    files = sorted((whole.out / "checkpoints").iterdir())
    assert [file.name for file in files] == [f"step-{step:09d}.pt" for step in (6, 8, 10)]
    files[2].write_bytes(files[2].read_bytes()[:-100])
    weight = torch.load(files[1], weights_only=True)["model"]["3.weight"].numpy().tobytes()
    files[1].write_bytes(files[1].read_bytes().replace(weight[:8], bytes(8)))  # it still loads
    again = train("oss", 2, "run", *NOISY, "--resume")
    assert again.printed.count("is damaged; using the checkpoint of step 6") == 2
    assert_same(again.weights, whole.weights)
    for file in files:
        file.write_bytes(b"?")
    assert (
        "every checkpoint is damaged" in ranks(2)(refusal, "oss", *NOISY, "--resume", "--out", whole.out)[1]
    )


def test_a_full_disk_leaves_the_old_file(tmp_path):
    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            self.file.write(data[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model.pt").write_text("old")
    with pytest.raises(OSError, match="cannot write .*model.pt .*No space left"):
        common.write_atomically(path, lambda file: torch.save(torch.ones(9), Full(file)))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys, common

def write(file):
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)

common.write_atomically(pathlib.Path(sys.argv[1]), write)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_a_kill_while_writing_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    code, output = run([sys.executable, "-c", KILLED_WHILE_WRITING, path], cwd=ROOT)
    assert code == -signal.SIGKILL, output
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_written_file_is_an_ordinary_one(tmp_path, has_nameless_files):
    def open_on_nfs(path, flags, *more, original=os.open):
        if os.path.isdir(path) and flags & os.O_WRONLY and not has_nameless_files:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return original(path, flags, *more)

    (path := tmp_path / "model.pt").write_text("old")
    usual_mode = stat.S_IMODE(path.stat().st_mode)
    with mock.patch.object(os, "open", open_on_nfs):
        common.write_atomically(path, lambda file: file.write(b"new"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == usual_mode
