"""What only the stand-in can show: that it catches faults, how often the host waits, who gets which card."""

import itertools
from argparse import Namespace
from datetime import timedelta
from unittest import mock

import data_parallel
import pipelines
import pytest
import standin
import torch
import torch.distributed as dist
from jobs import EVERY, FORK_WORKERS, ROOT, TABLE, TINY, USER, Forked, assert_same, read_run
from ranks import run_main
from torch import nn
from torch.nn.functional import cross_entropy

import common
from fourways.job.launch import Cards, choose_device
from fourways.models import loss as our_loss
from train_pipeline import Pipeline, new_group

pytestmark = pytest.mark.standin


def planted_faults():
    own, peer = torch.ones(4, 4, device="standin"), 1 - dist.get_rank()
    for stray in torch.ones(4, 4), torch.ones(4, 4, device="standin:3"):
        with pytest.raises(RuntimeError, match="on the same device"):
            own + stray
        with pytest.raises(ValueError, match="on this rank's card"):
            dist.all_reduce(stray)
    with pytest.raises(ValueError, match="strided"):
        dist.isend(own[:, 0], peer)
    group = dist.new_group(timeout=timedelta(seconds=1))
    works = [dist.isend(own, peer, group), dist.irecv(own.clone(), peer, group)]  # fine under gloo
    with pytest.raises(RuntimeError, match="stuck"):
        works[0].wait()


def test_a_stray_tensor_a_strided_send_and_crossed_sends_are_caught(ranks):
    ranks(2, "standin")(planted_faults)


def read_before_the_wait():
    total, arriving = torch.ones(3, device="standin"), torch.ones(3, device="standin")
    works = [dist.all_reduce(total, async_op=True), dist.broadcast(arriving, 0, async_op=True)]
    works[-1].future.result()  # the data has arrived, so no race is left to lose
    assert total.isnan().all() and arriving.isnan().all().item() == bool(dist.get_rank())
    for work in works:
        work.wait()
    assert (total.tolist(), arriving.tolist()) == ([2] * 3, [1] * 3)


def test_a_missing_wait_shows_every_time(ranks):
    ranks(2, "standin")(read_before_the_wait)


def errors_of_the_loss():
    torch.manual_seed(0)
    logits, targets = (5 * torch.randn(4, 50_000)).bfloat16(), torch.arange(4)
    with torch.autocast("standin", torch.bfloat16):
        found = [
            loss(logits.to("standin"), targets.to("standin"))
            for loss in (cross_entropy, our_loss.cross_entropy)
        ]
    return [abs(loss.item() - cross_entropy(logits.double(), targets).item()) for loss in found]


def test_logits_are_widened_before_the_loss(ranks):
    ((stock, ours),) = ranks(1, "standin")(errors_of_the_loss)
    assert stock > 1e-3 and ours < 1e-4


def order_on_a_card():
    inputs, targets = pipelines.rows(8)
    pipe, events = Pipeline(pipelines.noisy(), inputs, micro_batches=4, schedule="gpipe"), []
    pipe.module.register_forward_pre_hook(lambda *_: events.append("F"))
    receive = standin.Group.recv
    mock.patch.object(standin.Group, "recv", lambda *args: (events.append("r"), receive(*args))[1]).start()
    pipelines.gradients(pipe, inputs, targets)
    return "".join(events)


def test_a_host_never_waits_for_a_header_before_the_work_that_it_already_has(ranks):
    assert ranks(2, "standin")(order_on_a_card)[1] == "rFrFrFrF"


def waits_of(action):
    before = standin.install().count_waits()
    action()
    return standin.install().count_waits() - before


def each_kind_of_wait():
    own = torch.ones(3, device="standin")
    waits = [own.tolist, own[0].item, own.nonzero, torch.accelerator.current_stream().synchronize]
    assert [waits_of(action) for action in waits] == [1] * len(waits)
    assert waits_of(lambda: torch.ones(3).to(own)) == 1
    assert waits_of(lambda: torch.ones(3).to(own, non_blocking=True).sum() * torch.tensor(2)) == 0


def test_each_kind_of_wait_is_counted(ranks):
    ranks(1, "standin")(each_kind_of_wait)


def optimizer_waits(cls):
    model = nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Linear(64, 4)).to("standin")
    clip = {"local_grad_norm" if cls.__name__ == "DGCOptimizer" else "max_grad_norm": 0.1}
    optimizer = cls(model, torch.optim.AdamW, fused=True, **clip)
    inputs, targets = (tensor.to("standin") for tensor in pipelines.rows(8))

    def step():
        optimizer.zero_grad()
        with optimizer.no_sync():
            cross_entropy(model(inputs), targets).backward()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    return [waits_of(step) for _ in range(3)][1:]


@data_parallel.ALL
def test_an_optimizers_step_waits_once(ranks, cls):
    assert ranks(3, "standin")(optimizer_waits, cls) == [[1, 1]] * 3


def pipeline_waits(schedule, count, where):
    inputs, targets = (tensor.to(where) for tensor in pipelines.rows(16))
    pipe = Pipeline(pipelines.noisy(), inputs, micro_batches=count, schedule=schedule, max_grad_norm=0.1)
    assert pipe.device.type == "standin"
    optimizer = torch.optim.SGD(pipe.parameters())
    return [waits_of(lambda: pipe.train_step(inputs, targets, cross_entropy, optimizer)) for _ in range(3)][
        1:
    ]


@pipelines.EVERY_SCHEDULE
@pytest.mark.parametrize(("count", "where"), [(2, "standin"), (8, "standin"), (8, "cpu")])
def test_a_pipelines_step_waits_once(ranks, schedule, count, where):
    assert ranks(3, "standin")(pipeline_waits, schedule, count, where) == [[1, 1]] * 3


def program_waits(strategy, *flags):
    library, seen, end_step = standin.install(), [], common.Job.end_step

    def noting(job):
        seen.append(library.count_waits())
        end_step(job)

    mock.patch.object(common.Job, "end_step", noting).start()
    run_main(strategy, *flags, "--device", "auto", "--threads", 1, "--epochs", 1, "--micro-batches", 3)
    return [after - before for before, after in itertools.pairwise(seen)]


@EVERY
@pytest.mark.parametrize("job", ["images", "table", "text"])
def test_the_program_adds_no_wait(ranks, tmp_path, strategy, job):
    text = ["--dataset", "text", "--data-dir", ROOT / "LICENSE", "--model", "gpt:1,8", "--seq-length", 8]
    flags = {
        "images": [*TINY, "--precision", "fp16"],
        "table": [*TABLE, "--loss", f"{USER}:small", "--clip-grad", 1],
        "text": [*text, "--batch-size", 16, "--optimizer", "adamw", "--precision", "bf16-weights"],
    }[job]
    for steps in ranks(2, "standin")(program_waits, strategy, *flags, "--out", tmp_path):
        # Steps 2, 4, 8 and so on check a loss whose count is not known, and that reads its values.
        ordinary = [
            waits for step, waits in enumerate(steps, 2) if step > 2 and (job != "table" or step != 4)
        ]
        assert ordinary and set(ordinary) == {1}
    assert len(read_run(tmp_path).steps) == len(steps) + 1


@EVERY
def test_the_count_of_ones_own_labels_costs_no_wait(ranks, tmp_path, strategy):
    for steps in ranks(2, "standin")(program_waits, strategy, *TABLE, "--out", tmp_path):
        assert set(steps[1:]) == {1}


def choices():
    def choose(*seen, device="auto", backend="auto"):
        args = Namespace(device=device, backend=backend)
        seen = [Cards(host, tuple(names)) for host, *names in seen]
        found = [choose_device(args, seen, rank) for rank in range(len(seen))]
        torch.accelerator.set_device_index(0)
        return [device.index for device, _ in found], {backend for _, backend in found}

    both, cpu = ("a", "x", "y"), ([None] * 3, {"gloo"})
    assert choose(both, both, ("b", "z")) == ([0, 1, 0], {"standin"})
    assert choose(("a", "x"), ("a", "y")) == ([0, 0], {"standin"})  # each sees one card
    assert choose(both, both, ("b",)) == choose(both, both, both) == cpu
    assert choose(both, both, both, device="standin", backend="gloo") == ([0, 1, 0], {"gloo"})
    for current, expected in ([2, 1], [2, 1]), ([0, 0], [0, 1]):  # what a launcher has set, or has not
        seen = [Cards("a", ("x", "y", "z"), index) for index in current]
        args = Namespace(device="auto", backend="auto")
        assert [choose_device(args, seen, rank)[0].index for rank in range(2)] == expected
    torch.accelerator.set_device_index(0)
    with pytest.raises(ValueError, match="a has 3 ranks and 2 GPUs; start fewer"):
        choose(both, both, both, device="standin")
    with pytest.raises(ValueError, match="--device cuda.*use --device cpu"):
        choose(both, device="cuda")


def test_all_ranks_choose_their_devices_together(ranks):
    ranks(1, "standin")(choices)


def torchrun(folder, strategy, *flags, fault, launcher=()):
    start = ["torchrun", "--standalone", "--nproc_per_node=3", *launcher, *FORK_WORKERS, standin.__file__]
    job = [*TABLE, "--dataset", f"{USER}:table_alone", "--loss", f"{USER}:faulty", "--micro-batches", 1]
    job += ["--device", "auto", "--threads", 1, "--out", "run", *flags]
    return Forked(folder, *start, ROOT / f"train_{strategy}.py", *job, environment={"FAULT": fault}).wait()


def test_a_restart_on_cards_ends_as_an_undisturbed_run(train, tmp_path):
    code, output = torchrun(tmp_path, "oss", "--save-every", 3, fault="kill", launcher=["--max-restarts=1"])
    assert code == 0 and "stand-in, standin" in output and "at step 6" in output, output
    whole = train("ddp", 1, "whole", *TABLE, "--dataset", f"{USER}:table_alone")
    assert_same(read_run(tmp_path / "run").weights, whole.weights, 1e-6)


def test_the_check_for_cards_passes(tmp_path):
    (tmp_path / "check.py").write_text("from bench.check import main\nmain()")
    flags = ["--ranks", 2, "--model", "squeezenet1_1", "--batch-size", 4, "--image-size", 32, "--rounds", 2]
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, standin.__file__, "check.py"]
    code, output = Forked(tmp_path, *start, *flags).wait()
    assert code == 0 and "2 x stand-in" in output, output
    assert output.count(" ok ") == 11 and "\npipeline  " in output, output


def dtypes_that_reach_the_card(out):
    """The dtypes in which weight matrices are moved."""
    moved, to = [], nn.Module.to

    def noting(module, *args, **options):
        moved.extend(param.dtype for param in module.parameters() if param.is_cpu and param.dim() > 1)
        return to(module, *args, **options)

    mock.patch.object(nn.Module, "to", noting).start()
    flags = ["--precision", "bf16-weights", "--balance", "2,1", "--max-steps", 1, "--device", "auto"]
    run_main("pipeline", *TABLE, *flags, "--threads", 1, "--out", out)
    return set(moved)


def test_a_stage_is_cast_before_it_reaches_the_card(ranks, tmp_path):
    assert ranks(2, "standin")(dtypes_that_reach_the_card, tmp_path) == [{torch.bfloat16}] * 2


def a_group_of_a_bound_world():
    pipe = Pipeline(pipelines.noisy(), None, group=dist.new_group(), stages=1)
    dist.group.WORLD.bound_device_id = torch.device("standin", dist.get_rank())
    try:
        with pytest.raises(ValueError, match="leave out Pipeline.s group"):
            new_group([0, 1], None, pipe.group, None)  # as for replicas, or a shared weight
    finally:
        dist.group.WORLD.bound_device_id = None


def test_groups_that_the_whole_world_would_have_to_split_are_refused(ranks):
    ranks(2, "standin")(a_group_of_a_bound_world)
