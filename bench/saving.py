"""Private memory and time of saving, resuming and exporting. It needs Linux and transformers.

python -m bench.saving [--blocks 8 --width 960] [--only oss pipeline]

A thread samples each rank's anonymous memory, which leaves out the pages of mapped files.
"""

import argparse
import contextlib
import io
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from bench import harness
from common import Job
from fourways import files, scripts
from fourways.checkpoints import loading
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.models import pretrained

WARMED_BYTES = 3 << 30
PHASES = {
    "start": (loading, "load"),
    "save": (Checkpoints, "save"),
    "model.pt": (Checkpoints, "save_weights"),
    "export": (pretrained, "export"),
}


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Sampler:
    """The most private memory in each phase."""

    def __init__(self):
        self.phase, self.peaks = "build", {}
        threading.Thread(target=self.sample, daemon=True).start()

    def sample(self):
        while True:
            phase, now = self.phase, private_bytes()
            self.peaks[phase] = max(now, self.peaks.get(phase, 0))
            time.sleep(0.005)

    def during(self, phase, function):
        def sampled(*args):
            self.phase = phase
            function(*args)
            self.phase = "train"

        return sampled


def warm_pages():
    """A virtual machine may take four times as long to write to memory that it has not used lately."""
    if dist.get_rank() == 0:
        torch.ones(WARMED_BYTES, dtype=torch.uint8)
    dist.barrier()


def racing(save, times):
    """After each save, time one `torch.save` of the same tensors from memory. Both flush to the disk."""

    def both(checkpoints, *args):
        warm_pages()
        start = time.perf_counter()
        save(checkpoints, *args)
        ours = time.perf_counter() - start
        if dist.get_rank() == 0:
            saved = torch.load(
                path := max(checkpoints.folder.path.glob("checkpoints/step-*")), weights_only=True
            )
        warm_pages()
        if dist.get_rank() == 0:
            start = time.perf_counter()
            files.write_atomically(path.with_name(f"plain-{path.stem}"), lambda file: torch.save(saved, file))
            times.append((ours, time.perf_counter() - start))
        dist.barrier()

    return both


def make_model(folder, blocks, width):
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=blocks, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    (folder / "job.py").write_text(
        "import transformers\n"
        f"def model(): return transformers.LlamaForCausalLM.from_pretrained({str(folder / 'base')!r})\n"
    )


def train(strategy, folder, *more):
    flags = ["--model", f"{folder}/job.py:model", "--dataset", "text", "--data-dir", __file__]
    flags += ["--optimizer", "adamw", "--seq-length", "8", "--batch-size", "4", "--dataset-size", "64"]
    flags += ["--balance", "size"] if strategy == "pipeline" else []
    with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(Job, "validate"):
        scripts.load(strategy).main([*flags, "--out", f"{folder}/run", "--resume", *more])


def memory(strategy, folder, steps):
    """The most MB that any rank takes above its training peak, in each phase."""
    sampler = Sampler()
    for phase, (owner, name) in PHASES.items():
        mock.patch.object(owner, name, sampler.during(phase, getattr(owner, name))).start()
    train(strategy, folder, "--max-steps", steps)
    above = torch.tensor([sampler.peaks.get(phase, 0) - sampler.peaks["train"] for phase in PHASES])
    dist.all_reduce(above, dist.ReduceOp.MAX)
    mock.patch.stopall()
    return ", ".join(f"{phase} {size / 1e6:+.0f}" for phase, size in zip(PHASES, above, strict=True))


def run(strategy, folder, resumed):
    """On a rank. A resumed run gets new processes, as a process keeps some of the memory that it frees."""
    harness.join()
    lines, times = [memory(strategy, folder, "4" if resumed else "2")], []
    if resumed:
        with mock.patch.object(Checkpoints, "save", racing(Checkpoints.save, times)):
            train(strategy, folder, "--max-steps", "9", "--save-every", "1")
    if times:
        ours, plain = map(statistics.median, zip(*times, strict=True))
        ratio = statistics.median(ours / plain for ours, plain in times)
        lines.append(f"a save takes {ours:.2f} s and torch.save {plain:.2f} s: {ratio:.2f} times")
    if dist.get_rank() == 0:
        size = max(folder.glob("run/checkpoints/step-*")).stat().st_size
        print(
            f"{strategy}, {'resumed' if resumed else 'new'}, {size / 1e6:.0f} MB:",
            "; ".join(lines),
            flush=True,
        )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--width", type=int, default=960)
    parser.add_argument("--only", nargs="+", default=["ddp", "oss", "pipeline", "dgc"])
    args = parser.parse_args()
    for strategy in args.only:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            make_model(Path(folder), args.blocks, args.width)
            for kind in "new", "resumed":
                harness.launch("bench.saving", 2, "none", [strategy, folder, kind])


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "resumed") if "RANK" in os.environ else main()
