"""What loading a --dataset gives."""

from typing import Any, NamedTuple

# Which samples a run trains on and which it holds out, as plain values and tensors. The run saves it, and a
# later run that starts from its checkpoint or weights follows it. Each kind of data has its own keys.
Split = dict[str, Any]


class Sets(NamedTuple):
    train: Any
    validation: Any  # or None
    description: dict[str, Any]  # for model.json: how the samples are prepared
    split: Split
    notices: list[str]  # for the header
