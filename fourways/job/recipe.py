"""What the flags ask of the optimizer: its options, its parameter groups and its learning rate."""

import argparse
import math
from typing import Any

import torch
from torch import nn, optim

from fourways.errors import UserError
from fourways.flags import PRECISIONS
from fourways.job.masters import params_in


def default_rate(args: argparse.Namespace, is_trained: bool) -> float:
    """The rate that suits random weights would ruin trained ones."""
    usual = 0.05 if args.optimizer == "sgd" else 0.001
    return usual / 10 if is_trained or args.init_from else usual


def optimizer_options(args: argparse.Namespace, model: nn.Module) -> dict[str, Any]:
    if args.min_lr > args.lr:
        raise UserError(f"--min-lr is above --lr, {args.lr:g}: lower it")
    options = {"lr": args.lr, "weight_decay": args.weight_decay}
    if args.optimizer == "sgd":
        options |= {"momentum": args.momentum, "nesterov": args.nesterov}
    elif args.optimizer == "rmsprop":
        options["momentum"] = args.momentum
    else:
        options["betas"] = (args.momentum, args.beta2)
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


def learning_rate(args: argparse.Namespace, step: int, steps_per_epoch: int, total_steps: int) -> float:
    warmup = args.warmup_steps or args.warmup_epochs * steps_per_epoch
    if step < warmup:
        return args.lr * min(1, (step + 1) / warmup)
    if args.lr_schedule == "cosine":
        cosine = math.cos(math.pi * (step - warmup) / (total_steps - warmup))
        return args.min_lr + (args.lr - args.min_lr) * (1 + cosine) / 2
    if args.lr_schedule == "step":
        milestones = [epoch * steps_per_epoch for epoch in args.lr_milestones or []]
        milestones = milestones or [0.5 * total_steps, 0.75 * total_steps]
        return args.lr * 0.1 ** len([milestone for milestone in milestones if step >= milestone])
    return args.lr


def add_missing_momentum(optimizer: optim.Optimizer, *_: object) -> None:
    """Fused SGD fails if a parameter gets its first gradient later than the others do."""
    for param in params_in(optimizer.param_groups):
        if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def autocast(args: argparse.Namespace, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[args.precision], enabled=args.precision != "fp32")
