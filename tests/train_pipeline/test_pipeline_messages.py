"""On macOS, gloo waits for ever if a message is shorter than its buffer. Linux accepts it, so we compare."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pipelines import gradients, rows
from torch import nn

from train_pipeline import HEADER_BYTES, Pipeline


class Annotate(nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.empty(0), "x" * self.length


class Read(nn.Linear):
    def forward(self, values):
        assert values[2] == "x" * self.length
        return super().forward(values[0])


def messages(lengths):
    """How many messages of each length and tag this rank sent, and how many it asked for."""
    seen = {"send": Counter(), "recv": Counter()}
    for name, counter in seen.items():
        call = getattr(dist.ProcessGroup, name)

        def noting(group, tensors, peer, tag, call=call, counter=counter):
            counter.update([(tensors[0].nbytes, tag)])
            return call(group, tensors, peer, tag)

        mock.patch.object(dist.ProcessGroup, name, noting).start()
    model = nn.Sequential(Annotate(6, 6), Read(6, 4))
    pipe = Pipeline(model, None, micro_batches=2, balance=[1, 1])
    for model[0].length in lengths:
        model[1].length = model[0].length
        gradients(pipe, *rows(5))
    pipe.gather_state_dict()
    return seen["send"], seen["recv"]


@pytest.mark.parametrize("lengths", [[0], range(HEADER_BYTES - 200, HEADER_BYTES - 100), [2 << 20]])
def test_every_receive_is_as_long_as_its_send(ranks, lengths):
    (sent, received), (sent_back, arrived) = ranks(2)(messages, lengths)
    assert sent == arrived and sent_back == received and sent.total() >= 4
    assert (sent.total() > 4 * len(lengths)) == (lengths != [0])  # some headers were too long for one piece
