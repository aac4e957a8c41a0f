"""The plan's peak against the measured `peak_tensor_bytes`, on the CPU. It needs transformers.

python -m bench.plan [--ranks 2 4] [--models resnet gpt llama] [--all-rows]
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from bench import harness
from fourways import compare, scripts

TEXT = ["--dataset", "text", "--data-dir", str(scripts.FOLDER / "train_pipeline.py"), "--optimizer", "adamw"]
TEXT += ["--batch-size", "16", "--seq-length", "128", "--dataset-size", "160"]
JOBS = {
    "resnet": ["--model", "resnet18", "--dataset", "fake", "--image-size", "64", "--batch-size", "32"],
    "gpt": ["--model", "gpt:4,256", *TEXT],
    "llama": ["--model", f"{__file__}:llama", *TEXT],
}


def llama():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, use_cache=False, **sizes))


def train(runs):
    harness.join()
    for run in json.loads(Path(runs).read_text()):
        with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as out:
            scripts.load(run["strategy"]).main([*run["job"], *run["flags"], "--max-steps", "2", "--out", out])
            result = None if dist.get_rank() else json.loads(Path(out, "result.json").read_text())
        if result:
            planned, measured = run["peak_bytes"], result["peak_tensor_bytes"]
            sent = f"{run['bytes_sent_per_step'] / result['bytes_sent_per_step'] - 1:+6.1%}"
            print(
                f"{run['model']:7} {result['world_size']} {run['strategy']:9} {planned / 1e6:7.1f} "
                f"{measured / 1e6:7.1f} MB {planned / measured - 1:+6.1%}; sent",
                "(warm-up)" if result.get("ended_in_warmup") else sent,
                *run["flags"],
                flush=True,
            )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--models", choices=JOBS, nargs="+", default=list(JOBS))
    parser.add_argument("--all-rows", action="store_true", help="the leanest settings and bf16 too")
    args, flags = parser.parse_known_args()
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as out:
            runs = []
            for model in args.models:
                job = [*JOBS[model], "--device", "cpu", *flags]
                folder = f"{out}/{model}"
                with contextlib.redirect_stdout(io.StringIO()):
                    compare.main(["--plan", "--nproc", str(ranks), "--memory", "1MB", "--out", folder, *job])
                rows = json.loads(Path(folder, "plan.json").read_text())["rows"]
                rows = [row for row in rows if row["ranks"] == ranks]
                firsts = {row["strategy"]: row for row in reversed(rows)}.values()
                runs += [row | {"model": model, "job": job} for row in rows if args.all_rows or row in firsts]
            Path(out, "runs.json").write_text(json.dumps(runs))
            harness.launch("bench.plan", ranks, "none", [f"{out}/runs.json"])


if __name__ == "__main__":
    train(sys.argv[1]) if "RANK" in os.environ else main()
