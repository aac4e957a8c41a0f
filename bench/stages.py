"""The private memory that a pipeline's worst rank takes before its first step. It needs transformers.

python -m bench.stages [--blocks 16 --width 960]
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import ByT5Tokenizer, LlamaForCausalLM  # noqa: F401 - so that the import is not measured

import train_pipeline
from bench import harness, saving
from support.job import Job

JOB = "--dataset text --seq-length 8 --batch-size 4 --dataset-size 16 --max-steps 1 --balance size"


def run(model, text):
    harness.join()
    bare, sampler = saving.private_bytes(), saving.Sampler()
    mock.patch.object(Job, "open_run", sampler.during("start", Job.open_run)).start()
    with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory(dir=".") as out:
        train_pipeline.main([*JOB.split(), "--model", model, "--data-dir", text, "--out", out])
    dist.all_reduce(worst := torch.tensor(sampler.peaks["build"] - bare), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{model.split(':')[0]}, {dist.get_world_size()} stages: {worst / 1e6:.0f} MB", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--width", type=int, default=960)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        saving.make_model(Path(folder), args.blocks, args.width, tokens=384)
        ByT5Tokenizer().save_pretrained(f"{folder}/base")  # a token for each byte
        for model in f"gpt:{args.blocks},{args.width}", f"hf:{folder}/base":
            for stages in 1, 2, 4:
                harness.launch("bench.stages", stages, "none", [model, __file__])


if __name__ == "__main__":
    run(*sys.argv[1:]) if "RANK" in os.environ else main()
