"""What each of the scripts' flags means for resuming, for comparing runs, and across machines."""

import argparse

from .core import UserError

# These may differ between the machines of one job.
PER_MACHINE_FLAGS = ("data_dir", "out", "resume", "threads", "num_workers")
ROLES = {
    # A resumed run must keep these, or its step and its optimizer's state would change their meaning.
    "fixed": "model dataset dataset_size image_size batch_size seed optimizer momentum seq_length",
    # A resumed run does not announce that these have changed.
    "unannounced": "resume out max_steps evaluate",
    # Runs of different strategies are comparable if these are equal.
    "job": "model dataset dataset_size image_size num_classes loss init_from epochs max_steps batch_size "
    "optimizer lr momentum nesterov weight_decay no_decay_norm lr_schedule lr_milestones warmup_epochs "
    "clip_grad precision seq_length collate",
    # Repeats of one strategy may differ in these alone.
    "repeat": "out data_dir resume seed timeout save_every tensorboard",
    # A comparison sets these itself, so the command that it recommends leaves them out.
    "comparison": "out threads device resume evaluate",
}


def having(role: str) -> list[str]:
    return ROLES[role].split()


def spelling(key: str) -> str:
    return "--" + key.replace("_", "-")


def model_kind(name: str) -> str:
    """What --model names: "hf", "file", "gpt", or else "image", for the built-in and torchvision models."""
    if name.startswith("hf:"):
        return "hf"
    return "file" if ".py" in name else "gpt" if name.partition(":")[0] == "gpt" else "image"


def check(args: argparse.Namespace) -> None:
    """Refuse flags that make no sense together."""
    kind = model_kind(args.model)
    if args.seq_length and not (args.dataset == "text" or kind == "gpt"):
        raise UserError("--seq-length is for --dataset text, or --model gpt:L,D")
    if args.evaluate and not (args.init_from or args.resume or kind == "hf"):
        raise UserError("--evaluate needs --init-from or --resume")
    if args.resume is True and not args.out:
        raise UserError("--resume needs a PATH or an --out")
