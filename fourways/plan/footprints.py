"""What each strategy's worst rank holds at its peak, and what a rank sends."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fourways import scripts
from fourways.plan.sizing import ModelSizes, Portion


def all_reduce(size: float, ranks: float) -> float:
    """The bytes that a rank sends. A ring passes each of its `ranks` pieces on twice."""
    return 2 * size * (ranks - 1) / ranks


class Footprint(NamedTuple):
    """A rank at its peak, in bytes."""

    weights: float
    gradients: float  # with the copies that are made to send or to step them
    state: float
    activations: float
    sent: float = 0  # a step
    crossing: float = 0  # what the busiest machine sends to others in a step
    flops: float = 0  # in a step, with idle time counted as if it computed
    replicas: int = 1
    flags: tuple[str, ...] = ()  # the script's own, that make this setting

    @property
    def peak(self) -> float:
        return self.weights + self.gradients + self.state + self.activations


class Sizes(ModelSizes):
    """Each strategy has a method, which yields its settings for that many ranks."""

    machines = 1

    def replicated(
        self, model: Portion, ranks: int, gradients: np.ndarray, at_step: float, state: float, sent: float
    ) -> Iterator[Footprint]:
        """For the strategies in which each rank has the whole model. A ring leaves each machine once."""
        held, activations = model.worst(gradients, at_step)
        yield Footprint(
            model.weights,
            held,
            state,
            activations + self.batch_bytes(ranks),
            sent,
            crossing=sent * (self.machines > 1),
            flops=model.flops * self.args.micro_batches,
            replicas=ranks,
        )

    def ddp(self, ranks: int) -> Iterator[Footprint]:
        model = self.model(ranks)
        packing = np.minimum(model.complete / 2, scripts.load("ddp").BUCKET_BYTES[self.kind])
        at_step = model.trainable + 1.5 * model.widened  # with a half-precision copy of the masters
        return self.replicated(
            model,
            ranks,
            model.accumulated + packing,
            at_step,
            model.state,
            all_reduce(model.trainable, ranks),
        )

    def oss(self, ranks: int) -> Iterator[Footprint]:
        model = self.model(ranks)
        widening = 2 if model.widened else 1  # the mean is float32 beside masters
        in_flight = all_reduce(np.minimum(model.complete, scripts.load("oss").BYTES_IN_FLIGHT), ranks)
        # Of the complete gradients, a rank has its shards' sums, and the shards that it sends and receives.
        gradients = model.accumulated + in_flight + model.complete * (widening / ranks - 1)
        at_step = model.trainable * widening / ranks
        sent = all_reduce(model.trainable, ranks)
        for needs in self.replicated(model, ranks, gradients, at_step, model.state / ranks, sent):
            local = ranks / self.machines  # on a CPU, each of these sends to each rank elsewhere
            pairs = local * (ranks - local) / max(1, ranks - 1) if self.kind == "cpu" else 1
            yield needs._replace(crossing=needs.crossing * pairs)

    def dgc(self, ranks: int) -> Iterator[Footprint]:
        dgc = scripts.load("dgc")
        args = self.args
        model = self.model(ranks, half=False)
        if args.optimizer == "rmsprop":
            raise ValueError("it has no rule for rmsprop")
        dgc.fill_defaults(args, args.epochs * self.loader.steps_per_epoch)
        least = args.dense_below if args.compress_ratio < 1 else math.inf
        lengths = [param.numel() for param in model.params if param.dim() > 1 and param.numel() >= least]
        entries = sum(lengths)
        whole = model.trainable - 4 * entries
        state = entries * (12 if args.optimizer == "sgd" else 8) + whole * max(1, self.states)
        state += 4 * max(lengths, default=0)  # the zero gradient

        # The most is chosen in a warm-up's first phase. An entry is several indices and values for a while.
        ratio = args.compress_ratio ** (1 / (dgc.WARMUP_PHASES + 1) if args.compress_warmup_epochs else 1)
        at_step = model.trainable + whole + entries * (1 + min(ratio * (30 + 8 * ranks), 12))
        # An entry is an index and a value, and goes to each peer, unless a dense message is smaller.
        sparse = entries * args.compress_ratio * (6 if args.half_values else 8) * (ranks - 1)
        sent = min(sparse, all_reduce(4 * entries, ranks)) + all_reduce(whole, ranks)
        return self.replicated(model, ranks, model.accumulated, at_step, state, sent)

    def pipeline(self, ranks: int) -> Iterator[Footprint]:
        """The worst rank at each depth, cut to even out memory or else time, and recomputing too."""
        if self.cannot_cut:
            raise self.cannot_cut
        pipeline = scripts.load("pipeline")
        args = self.args
        layers = len(self.layers)
        fixed = args.balance if isinstance(args.balance, list) else []
        depths = [asked] if (asked := args.stages or len(fixed)) else range(layers, min(ranks, 2) - 1, -1)
        if not (depths := [stages for stages in depths if ranks % stages == 0 and stages <= layers]):
            raise ValueError(f"the stages must divide {ranks} ranks, and be {layers} at most")
        recomputes = dict.fromkeys([args.recompute, "always"])
        each_layer = functools.cache(functools.partial(self.stages, [1] * layers))
        for by_time, recompute, stages in itertools.product((False, True), recomputes, depths):
            replicas = ranks // stages
            count = min(args.micro_batches, math.ceil(args.batch_size / replicas))
            held = [
                pipeline.most_held(pipeline.SCHEDULES[args.schedule](stage, stages, count))
                for stage in range(stages)
            ]
            if not (balance := fixed):
                live = held if recompute == "never" else [1] * stages
                balance = pipeline.partition(
                    [
                        [
                            p.flops if by_time else p.weights + p.trainable + p.state + many * p.kept
                            for p in each_layer(replicas)
                        ]
                        for many in live
                    ]
                )
            parts = self.stages(pipeline.check_balance(balance, stages, layers), replicas)
            needs = [self.stage(parts, stage, held[stage], recompute, replicas) for stage in range(stages)]
            flags = ["--balance", ",".join(map(str, balance))]
            flags += ["--stages", str(stages)] if replicas > 1 else []
            flags += ["--recompute", recompute] if recompute != args.recompute else []
            slots = (count + stages - 1) * (1 if recompute == "never" else 4 / 3)
            local = ranks // self.machines
            machines = [
                [rank % stages for rank in range(first, first + local)] for first in range(0, stages, local)
            ]
            yield max(needs, key=lambda stage: stage.peak)._replace(
                sent=sum(self.sent(parts, [stage], replicas) for stage in range(stages)) / stages,
                crossing=max(self.sent(parts, machine, replicas) for machine in machines),
                flops=slots * max(part.flops for part in parts),
                replicas=replicas,
                flags=tuple(flags),
            )

    def sent(self, parts: list[Portion], stages: list[int], replicas: int) -> float:
        """What some consecutive ranks, which hold these stages, send to all the other ranks."""
        messages = parts[stages[0]].returned + parts[stages[-1]].outputs
        users = Counter(param for part in parts for param in part.params)
        here = Counter(param for stage in stages for param in parts[stage].params)
        return self.args.micro_batches * messages + sum(
            all_reduce(4 * param.numel(), replicas * users[param])  # in float32
            for param in here
            if here[param] < replicas * users[param]
        )

    def stage(self, parts: list[Portion], stage: int, held: int, recompute: str, replicas: int) -> Footprint:
        own = parts[stage]
        others = {param for part in parts if part is not own or replicas > 1 for param in part.params}
        averaged = sum(4 * param.numel() for param in others.intersection(own.params))  # in float32
        waiting = held * own.inputs + (held - 1) * (own.kept if recompute == "never" else 0)
        waiting += (
            min(self.args.micro_batches, scripts.load("pipeline").SENDS_IN_FLIGHT)
            * (own.returned + own.outputs)
            + own.result
        )
        own = own._replace(activations=own.activations + waiting)
        gradients, activations = own.worst(own.accumulated, own.trainable + max(1.5 * own.widened, averaged))
        activations += self.batch_bytes(replicas) if own.result or not stage else 0
        return Footprint(own.weights, gradients, own.state, activations)
