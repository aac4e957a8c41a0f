"""The wall-clock time to tuned dense training's validation loss, on a slow link.

python -m bench.race --link 20mbit [--picture docs/race.png] [--text book.txt]
python -m bench.race --only powersgd:8,6e-3,3000 local-sgd:64,6e-3,2500     to tune: setting, rate, steps

A rate that decays to zero reaches its lowest loss at its last step. So each contender's schedule is as short
as it can be, and still reach the target. Tuning needs no slow link, as the link changes no loss.
"""

import argparse
import itertools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.distributed.optim import PostLocalSGDOptimizer

from bench import data_parallel, harness, language
from train_dgc import DGCOptimizer

TURN = 1.0  # seconds that a contender trains before the next one's turn
SCORES = 10  # validations in a run, which are not timed


class Entry(NamedTuple):
    method: str
    setting: float  # DGC's ratio, PowerSGD's rank, or local SGD's steps between two averages
    lr: float
    steps: int

    def __str__(self):
        return f"{self.method}:{self.setting:g},{self.lr:g},{self.steps}"


def entry(text):
    method, _, numbers = text.partition(":")
    setting, lr, steps = numbers.split(",")
    return Entry(method, float(setting), float(lr), int(steps))


TUNED = [
    Entry("dgc", 0.005, 6e-3, 2000),
    Entry("local-sgd", 128, 6e-3, 3500),
    Entry("powersgd", 8, 6e-3, 2600),
    Entry("half", 0, language.LR, language.STEPS),
    Entry("ddp", 0, language.LR, language.STEPS),
]
LABELS = {
    "dgc": "our DGC",
    "local-sgd": "torch's local SGD",
    "powersgd": "torch's PowerSGD",
    "half": "torch's DDP, float16",
    "ddp": "torch's DDP",
}


def set_up(entry, model):
    """What to call for a forward, and the optimizer."""
    options = language.ADAMW | {"lr": entry.lr}
    if entry.method == "dgc":
        clip = language.CLIP * math.sqrt(dist.get_world_size())
        return model, DGCOptimizer(
            model, torch.optim.AdamW, compress_ratio=entry.setting, local_grad_norm=clip, **options
        )
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    optimizer.register_step_pre_hook(lambda *_: clip_gradients(model))
    if entry.method == "local-sgd":
        return model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(int(entry.setting)))
    wrapped = data_parallel.wrap(model, 25)  # one bucket: with several, PowerSGD can deadlock gloo
    if entry.method == "half":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if entry.method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, int(entry.setting), start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped, optimizer


def clip_gradients(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), language.CLIP)


class Runner:
    """One contender's training, which has a clock of its own."""

    def __init__(self, entry, sets, seed, device):
        self.entry = entry
        self.device = device
        self.model = language.build(seed, device)
        self.forward, self.optimizer = set_up(entry, self.model)
        self.schedule = language.schedule(getattr(self.optimizer, "optim", self.optimizer), entry.steps)
        train, self.validation = sets
        self.batches = language.batches(train, entry.steps, seed, device)
        self.steps = 0
        self.seconds = 0.0
        self.bytes_sent = 0
        self.curve = []  # of seconds and validation losses

    def take_turn(self):
        steps = max(1, round(TURN * self.steps / self.seconds)) if self.steps else 3
        steps = min(steps, self.entry.steps - self.steps)
        dist.barrier()
        sent_before = harness.bytes_on_link()
        begin = harness.now(self.device)
        for _ in range(steps):
            harness.stepper(self.forward, self.optimizer, *next(self.batches))()
            self.schedule.step()
        self.steps += steps
        if self.entry.method == "local-sgd" and self.steps == self.entry.steps:
            average_parameters(self.model.parameters(), dist.group.WORLD)
        seconds = torch.tensor(harness.now(self.device) - begin, device=self.device)
        self.bytes_sent += harness.bytes_on_link() - sent_before
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        self.seconds += seconds.item()

    def progress(self, limit):
        return max(self.steps / self.entry.steps, self.seconds / limit)

    def score(self):
        model = language.build(0, self.device)
        model.load_state_dict(self.model.state_dict())
        if self.entry.method == "local-sgd":  # the mean of its replicas is better than each
            average_parameters(model.parameters(), dist.group.WORLD)
        self.curve.append((self.seconds, language.validation_loss(model, self.validation, self.device)))

    def describe(self):
        whole = self.seconds * self.entry.steps / self.steps
        outcome = (
            ""
            if self.steps == self.entry.steps
            else f", stopped at step {self.steps} of a run of {whole:.0f} s"
        )
        return (
            f"{self.entry!s:28} loss {self.curve[-1][1]:.4f} after {self.seconds:.1f} s, "
            f"{self.bytes_sent / self.steps / 1e3:.1f} kB a step{outcome}"
        )


def race(runners, limit, scores):
    """Whoever is least far goes next, so that the machine's drift meets all alike."""
    while (runner := min(runners, key=lambda each: each.progress(limit))).progress(limit) < 1:
        runner.take_turn()
        if runner.progress(limit) >= (len(runner.curve) + 1) / scores:
            runner.score()


def draw(runners, target, link, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for runner in runners:
        axes.plot(*zip(*runner.curve, strict=True), marker=".", label=LABELS[runner.entry.method])
    axes.axhline(target, color="grey", linestyle="--", label="dense training's final loss")
    axes.set(
        title=f"A small GPT on two ranks (link: {link})", xlabel="seconds", ylabel="validation loss", xlim=0
    )
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=entry, help="run these in turn, and score only their ends")
    parser.add_argument("--text", help="(default: Python's library)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--limit", type=float, default=105, help="seconds after which a contender stops")
    parser.add_argument("--target", type=float, default=language.DENSE_LOSS, help="for the picture")
    parser.add_argument("--picture")
    args, device = harness.start("bench.race", parser)
    harness.keep_freed_pages()
    sets = language.load_text(args.text)
    heats = [[each] for each in args.only] if args.only else [TUNED]
    for heat, seed in itertools.product(heats, args.seeds):
        runners = [Runner(each, sets, seed, device) for each in heat]
        race(runners, math.inf if args.only else args.limit, scores=1 if args.only else SCORES)
        if dist.get_rank() == 0:
            print(*(runner.describe() for runner in runners), sep="\n", flush=True)
    if args.picture and dist.get_rank() == 0:
        draw(runners, args.target, args.link, args.picture)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
