"""The `main` functions of the four scripts of version 0.1.0. People have copied them: do not edit.

Only their names differ from the release.
"""

import math
from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING

from torch import nn

from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer
from train_pipeline import RECOMPUTE, SCHEDULES, Pipeline

_StockOptimizer = None  # for --stock, which needs the private methods of its own file


def ddp_main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, own = common.make_parser("ddp", __doc__)
    own.add_argument("--stock", action="store_true", help="use torch's DistributedDataParallel")

    with common.open_job("ddp", parser, argv) as job:
        args = job.args
        model = job.build_model()
        optimizer = (_StockOptimizer if args.stock else AllReduceOptimizer)(
            job.param_groups(model),
            job.optimizer_class,
            max_grad_norm=args.clip_grad,
            **job.optimizer_options,
        )
        forward, no_sync = model, optimizer.no_sync
        if args.stock:
            optimizer.close()
            forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            no_sync = forward.no_sync
        job.start(model, optimizer)

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else no_sync():
                    job.scaled_loss(forward, micro_batch).backward()
            optimizer.step()
            job.end_step()
        job.finish()


def oss_main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, _ = common.make_parser("oss", __doc__)

    with common.open_job("oss", parser, argv) as job:
        args = job.args
        model = job.build_model()
        optimizer = ShardedOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            max_grad_norm=args.clip_grad,
            free_gradients=True,
            **job.optimizer_options,
        )
        optimizer.overlap_forward(model)
        job.start(model, optimizer)

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else optimizer.no_sync():
                    job.scaled_loss(model, micro_batch).backward()
            optimizer.step()
            job.end_step()
        job.finish()


def pipeline_main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    def balance(text: str) -> list[int] | str:
        return text if text == "size" else [int(count) for count in text.split(",")]

    parser, own = common.make_parser("pipeline", __doc__)
    parser.set_defaults(micro_batches=4)
    own.add_argument("--schedule", choices=list(SCHEDULES), default="1f1b", help="order of work")
    own.add_argument("--balance", type=balance, help="layers a stage, as 3,5; or size (default: by time)")
    own.add_argument("--recompute", choices=RECOMPUTE, default="never", help="repeat forwards, for memory")
    own.add_argument("--stages", type=common.number(int, least=1), help="(default: one a rank)")
    own.add_argument("--deferred-batch-norm", action="store_true", help="update statistics once a step")

    with common.open_job("pipeline", parser, argv) as job:
        args = job.args
        stages = args.stages or job.world_size
        saved = job.saved_layout.get("balance", [])
        keep_saved = len(saved) == stages and not isinstance(args.balance, list)
        with job.autocast():
            pipe = Pipeline(
                job.build_layers(stages),
                job.sample(replicas=max(1, job.world_size // stages)),
                micro_batches=args.micro_batches,
                schedule=args.schedule,
                balance=saved if keep_saved else args.balance,
                recompute=args.recompute,
                device=job.device,
                max_grad_norm=args.clip_grad,
                stages=stages,
                deferred_batch_norm=args.deferred_batch_norm,
                timeout=timedelta(seconds=args.timeout),
            )
        optimizer = job.optimizer_class(job.param_groups(pipe.module), **job.optimizer_options)
        job.start(
            pipe.module,
            optimizer,
            engine=pipe,
            predict=pipe.predict,
            stages=stages,
            layout={"balance": pipe.balance},
            header=pipe.describe(),
        )

        for batch in job.batches():
            optimizer.zero_grad()
            with job.autocast():
                pipe.train_step(batch.inputs, batch.targets, job.loss)
            optimizer.step()
            job.end_step()
        job.finish(balance=pipe.balance)


def dgc_main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, own = common.make_parser("dgc", __doc__)
    share, epochs = common.number(float, above=0, most=1), common.number(float, least=0)
    own.add_argument("--compress-ratio", type=share, default=0.001, help="share of entries sent")
    own.add_argument("--compress-warmup-epochs", type=epochs, help="(default: --epochs / 4, at most 4)")
    own.add_argument("--selection", choices=["exact", "sampled"], default="exact", help="of the largest")
    own.add_argument("--sample-ratio", type=share, default=0.01, help="for --selection sampled")
    own.add_argument("--half-values", action="store_true", help="send values as float16")
    own.add_argument("--no-momentum-masking", action="store_true", help="keep sent entries' velocity")

    with common.open_job("dgc", parser, argv) as job:
        args = job.args
        model = job.build_model()
        warmup = args.compress_warmup_epochs
        warmup = min(4, args.epochs / 4) if warmup is None else warmup
        optimizer = DGCOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            local_grad_norm=args.clip_grad and args.clip_grad * math.sqrt(job.world_size),
            compress_ratio=args.compress_ratio,
            warmup_steps=round(warmup * job.steps_per_epoch),
            selection=args.selection,
            sample_ratio=args.sample_ratio,
            momentum_masking=not args.no_momentum_masking,
            half_values=args.half_values,
            **job.optimizer_options,
        )
        job.start(model, optimizer)

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else optimizer.no_sync():
                    job.scaled_loss(model, micro_batch).backward()
            optimizer.step()
            job.end_step()
        warming = args.compress_ratio < 1 and 0 < optimizer.steps <= optimizer.warmup_steps
        if warming:
            job.notes.append(
                "The run ended inside DGC's warm-up, so its speed and traffic are not the steady "
                "state: pass --compress-warmup-epochs 0 to measure that."
            )
        job.finish(ended_in_warmup=warming)
