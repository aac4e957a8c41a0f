"""Small layered nets, and the checks that hold Pipeline to a one-process loop."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from train_pipeline import SCHEDULES, Pipeline

EVERY_SCHEDULE = pytest.mark.parametrize("schedule", SCHEDULES)


class Fork(nn.Module):
    """Passes on an integer tensor, a constant, and a member whose gradient is never made."""

    def __init__(self):
        super().__init__()
        self.used, self.ignored = nn.Linear(12, 6), nn.Linear(12, 6)

    def forward(self, x):
        return self.used(x), self.ignored(x), x.argmax(1), x.shape[0]


class Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.table = nn.Linear(6, 6), nn.Embedding(12, 6)

    def forward(self, values):
        x, _, index, count = values
        x = self.twice(self.twice(x.view(count, 1, 6)).relu_())
        return x[:, 0] + self.table(index)


def layers(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 3, 2, stride=2),
        nn.Flatten(),
        Fork(),
        Join(),
        nn.Linear(6, 4),
    )
    return model.to(device, torch.float64, memory_format=torch.channels_last)


BALANCES = {1: [7], 2: [1, 6], 3: [1, 4, 2], 4: [1, 1, 3, 2]}  # at 4, a stage has no parameters


def batch(size, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 2, 4, 4, generator=generator, dtype=torch.float64)
    return inputs.to(device), torch.randint(4, (size,), generator=generator).to(device)


def gradients(pipe, inputs, targets, loss_fn=cross_entropy):
    """The stage's gradients by name, as a step that moves no weight hands them to the optimizer."""
    optimizer, found = torch.optim.SGD(pipe.parameters(), lr=0.0), {}
    named = dict(pipe.module.named_parameters())
    optimizer.register_step_pre_hook(lambda *_: found.update({name: p.grad for name, p in named.items()}))
    pipe.train_step(inputs, targets, loss_fn, optimizer)
    return found


def assert_gradients(found, reference, **tolerance):
    expected = {name: param.grad for name, param in reference.named_parameters() if name in found}
    torch.testing.assert_close(found, expected, **tolerance or {"atol": 1e-12, "rtol": 0})


def equivalence(
    schedule, count, stages=None, clip=None, scale=1.0, nccl_order=False, device="cpu", **options
):
    stages, reference = stages or dist.get_world_size(), layers(device)
    pipe = Pipeline(
        layers(device),
        None,
        micro_batches=count,
        schedule=schedule,
        balance=BALANCES[stages],
        stages=stages,
        max_grad_norm=clip,
        **options,
    )
    pipe.loss_scale = scale
    if nccl_order:
        pipe._groups = pipe._groups._replace(uses_gloo=False)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.1) for m in (pipe, reference))
    found = {}
    ours.register_step_pre_hook(
        lambda *_: found.update({k: p.grad for k, p in pipe.module.named_parameters()})
    )
    for step, size in enumerate([8, 8, 2, 11]):
        inputs, targets = batch(size * pipe.replicas, step, device)
        mine = slice(pipe.replica * size, (pipe.replica + 1) * size)
        own = inputs[mine] if pipe.first else None, targets[mine] if pipe.last else None
        loss = pipe.train_step(*own, cross_entropy, ours)
        theirs.zero_grad()
        (expected := cross_entropy(reference(inputs), targets)).backward()
        if clip:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), clip).item()
            assert norm > clip and pipe.grad_norm == pytest.approx(norm)
        assert loss.item() == pytest.approx(expected.item())
        assert_gradients(found, reference)
        theirs.step()
    outputs = pipe.predict(inputs)
    torch.testing.assert_close(outputs, reference(inputs).detach() if pipe.last else None)
    torch.testing.assert_close(
        pipe.gather_state_dict(), {} if dist.get_rank() else dict(reference.cpu().state_dict())
    )
    pipe.load_state_dict({} if dist.get_rank() else layers().state_dict())
    torch.testing.assert_close(
        pipe.gather_state_dict(), {} if dist.get_rank() else dict(layers().state_dict())
    )


def follow(model, batches, loss_fn=cross_entropy, before=None, after=None, label="", **options):
    """Train `model` in a pipeline and in one process, and compare each loss and the final weights.

    `before` changes the model that the pipeline gets, and `after` the pipeline.
    """
    reference = copy.deepcopy(model)
    pipe = Pipeline(before(model) if before else model, batches[0][0], **options)
    if after:
        after(pipe)
    ours, theirs = (torch.optim.SGD(net.parameters(), 0.1, momentum=0.9) for net in (pipe, reference))

    def own(value):
        if pipe.replicas > 1 and isinstance(value, dict):
            return {key: own(item) for key, item in value.items()}
        return value.tensor_split(pipe.replicas)[pipe.replica] if pipe.replicas > 1 else value

    for inputs, targets in batches:
        loss = pipe.train_step(own(inputs), own(targets), loss_fn, ours)
        expected = loss_fn(reference(inputs), targets)
        expected = expected[0] if isinstance(expected, tuple) else expected
        expected.backward()
        assert loss.item() == pytest.approx(expected.item()), label
        theirs.step()
        theirs.zero_grad()
    for key, value in pipe.module.state_dict().items():
        expected = reference.state_dict()[key.replace("_orig_mod.", "")]
        torch.testing.assert_close(value, expected, atol=1e-10, rtol=0, msg=f"{label}: {key}")


def noisy():
    torch.manual_seed(0)
    block = lambda: [nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)]  # noqa: E731
    return nn.Sequential(*block(), *block(), nn.Linear(6, 4))


def rows(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 6, generator=generator), torch.randint(4, (count,), generator=generator)


def recomputation(schedule, half, deferred, device="cpu"):
    results = []
    for recompute in "never", "always", "except-last":
        balance = [3, 4] if dist.get_world_size() == 2 else None
        pipe = Pipeline(
            noisy(),
            rows(14)[0],
            micro_batches=3,
            schedule=schedule,
            balance=balance,
            recompute=recompute,
            deferred_batch_norm=deferred,
            device=device,
        )
        calls = []
        pipe.module.register_forward_hook(lambda *_: calls.append(1))  # noqa: B023
        torch.manual_seed(dist.get_rank())
        with torch.autocast(device, torch.bfloat16, enabled=half):
            found = gradients(pipe, *rows(14))
        assert len(calls) == {"never": 3, "always": 6, "except-last": 5}[recompute]
        results.append([found, pipe.module.state_dict(), torch.rand(3, device=device)])
        torch.testing.assert_close(results[-1], results[0], atol=0, rtol=0)
    assert pipe.module[1].num_batches_tracked == (1 if deferred else 3)
