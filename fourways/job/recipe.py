"""What the flags ask of the optimizer: its options, its parameter groups and its learning rate."""

import argparse
import math
from typing import Any

import torch
from torch import nn, optim

from fourways.flags import PRECISIONS
from fourways.job.masters import params_in


def default_rate(args: argparse.Namespace, is_trained: bool) -> float:
    """The rate that suits random weights would ruin trained ones."""
    usual = 0.05 if args.optimizer == "sgd" else 0.001
    return usual / 10 if is_trained or args.init_from else usual


def optimizer_options(args: argparse.Namespace, model: nn.Module) -> dict[str, Any]:
    options = {"lr": args.lr, "weight_decay": args.weight_decay}
    if args.optimizer == "sgd":
        options |= {"momentum": args.momentum, "nesterov": args.nesterov}
    elif args.optimizer == "rmsprop":
        options["momentum"] = args.momentum
    else:
        options["betas"] = (args.momentum, 0.999)
    # torch has no fused RMSprop, and its fused steps take only real weights.
    if args.optimizer != "rmsprop" and not any(param.is_complex() for param in model.parameters()):
        options["fused"] = True
    return options


def param_groups(args: argparse.Namespace, model: nn.Module) -> list[dict[str, Any]]:
    params = [param for param in model.parameters() if param.requires_grad]
    if not args.no_decay_norm:
        return [{"params": params}]
    matrices = [param for param in params if param.dim() > 1]
    vectors = [param for param in params if param.dim() <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def learning_rate(args: argparse.Namespace, step: int, steps_per_epoch: int) -> float:
    warmup = args.warmup_epochs * steps_per_epoch
    total = args.epochs * steps_per_epoch
    if step < warmup:
        return args.lr * min(1, (step + 1) / warmup)
    if args.lr_schedule == "cosine":
        return args.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if args.lr_schedule == "step":
        milestones = args.lr_milestones or [0.5 * args.epochs, 0.75 * args.epochs]
        passed = [epoch for epoch in milestones if step >= epoch * steps_per_epoch]
        return args.lr * 0.1 ** len(passed)
    return args.lr


def add_missing_momentum(optimizer: optim.Optimizer, *_: object) -> None:
    """Fused SGD fails if a parameter gets its first gradient later than the others do."""
    for param in params_in(optimizer.param_groups):
        if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def autocast(args: argparse.Namespace, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[args.precision], enabled=args.precision != "fp32")
