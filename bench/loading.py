"""Our loading against the libraries' own calls, and a script's step against its class in a bare loop.

python -m bench.loading tokens [--size 2]       MB of text, as one file and as JSON lines
python -m bench.loading pictures [--size 200]   JPEG files, of which half are read
python -m bench.loading script [--size 64]      the width of a GPT of two blocks
python -m bench.loading corpus [--size 9000]    millions of tokens, in a sparse file: the time to a first step
"""

import argparse
import contextlib
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torchvision
from PIL import Image

import train_oss
from bench import harness
from common import Job
from fourways.data import folder, pictures, slices, tokens
from fourways.models import gpt


def compare(name, ours, theirs, rounds):
    def seconds(work):
        begin = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            work()
        return time.perf_counter() - begin

    show(name, [(seconds(ours), seconds(theirs)) for _ in range(rounds)])


def show(name, pairs):
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    print(f"{name}: {statistics.median(ours for ours, _ in pairs):.3f} s, {ratio:.2f} times the peer's time")


def race_tokens(root, megabytes):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    source = "".join(file.read_text() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = (source * megabytes)[: megabytes * 10**6]
    records = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    (root / "all.txt").write_text(text)
    (root / "all.jsonl").write_text("\n".join(json.dumps({"text": record}) for record in records))

    def theirs():
        for start in range(0, len(records), 1000):  # as the datasets library's `map` calls it
            tokenizer(records[start : start + 1000], return_attention_mask=False)

    for name in "all.txt", "all.jsonl":

        def ours(name=name):
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=root)
            tokens.tokenize([root / name], tokenizer)

        compare(name, ours, theirs, rounds=3)


def race_pictures(root, count):
    torch.set_num_threads(1)  # as in a loader's worker
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    root /= "pictures"
    for number in range(count):
        (root / str(number % 10)).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(torch.randint(256, (24, 32, 3), dtype=torch.uint8).numpy())
        blobs.resize((500, 375)).save(root / str(number % 10) / f"{number}.jpg", quality=90)
    transform = pictures.make_transform(None, None, augment=True)
    batches = torch.arange(count // 2).split(32)

    def ours():
        data = folder.load(root, None, None, earlier={}, continues=False).train
        for indices in batches:
            slices.load(data, indices, indices, torch.utils.data.default_collate)

    def theirs():
        data = torchvision.datasets.ImageFolder(root, transform)
        for indices in batches:
            torch.utils.data.default_collate([data[index] for index in indices.tolist()])

    compare("listing and reading", ours, theirs, rounds=5)


def race_script(root, width):
    """A bare step follows each step of the script."""
    device = harness.join()
    model = gpt.gpt(2, width, 256, 64).to(device)
    optimizer = train_oss.ShardedOptimizer(model, torch.optim.AdamW, fused=True)
    bare = harness.stepper(model, optimizer, *torch.randint(256, (2, 8, 64), device=device))
    end_step = Job.end_step
    marks = []

    def end_step_and_race(job):
        end_step(job)
        marks.append(harness.now(device))
        bare()
        marks.append(harness.now(device))

    flags = ["--dataset", "manual", "--seq-length", "64", "--batch-size", "16", "--optimizer", "adamw"]
    flags += ["--model", f"gpt:2,{width}", "--steps", "40", "--out", str(root)]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(Job, "end_step", end_step_and_race),
        mock.patch.object(Job, "validate"),
    ):
        train_oss.main(flags)
    if dist.get_rank() == 0:
        seconds = torch.tensor(marks, dtype=torch.float64).diff().tolist()
        show("a step of train_oss.py", list(zip(seconds[11::2], seconds[12::2], strict=True)))
    dist.destroy_process_group()


def time_first_step(root, millions):
    """The validation file is as long as nanoGPT's. Each process may allocate 2 GB."""
    for name in "train.bin", "val.bin":
        np.random.default_rng().integers(50257, size=4_400_000, dtype=np.uint16).tofile(root / name)
    os.truncate(root / "train.bin", 2 * millions * 10**6)
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    command += [train_oss.__file__, "--dataset", "tokens", "--data-dir", root, "--model", "gpt:1,32"]
    for name in "first", "second":
        log = root / name / "metrics.jsonl"
        begin = time.perf_counter()
        job = subprocess.Popen([*command, "--batch-size", "4", "--out", log.parent], stderr=subprocess.PIPE)
        while not (log.exists() and log.stat().st_size):
            if job.poll() is not None:
                sys.exit(job.stderr.read().decode())
            time.sleep(0.1)
        print(f"the {name} run took a step after {time.perf_counter() - begin:.0f} s")
        job.terminate()
        job.communicate()


def main():
    races = {
        "tokens": (race_tokens, 2),
        "pictures": (race_pictures, 200),
        "script": (race_script, 64),
        "corpus": (time_first_step, 9000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=races)
    parser.add_argument("--size", type=int)
    args = parser.parse_args()
    if args.race == "script" and "RANK" not in os.environ:
        return harness.launch("bench.loading", 2, "none", sys.argv[1:])
    race, size = races[args.race]
    with tempfile.TemporaryDirectory() as root:
        race(Path(root), args.size or size)


if __name__ == "__main__":
    main()
