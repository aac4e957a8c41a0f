"""What earlier releases offered, and nothing here uses any more."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import Checkpoints
from ..core import count_hits, length
from ..cut import cut
from ..data.collate import Collate
from ..data.loader import load_data
from ..models.pretrained import export
from .failures import Watch, fresh_store
from .masters import Masters
from .memory import Tensors


def extras(flag: str = "") -> SimpleNamespace:
    parts = Checkpoints, Collate, Masters, Tensors, Watch, cut, export, fresh_store
    return SimpleNamespace(**{part.__name__: part for part in parts}, load_data=load_data)


def score(outputs: Any, targets: Any, loss: Tensor) -> Tensor:
    """Sums over the samples: loss, top-1 hits, top-5 hits, and 1. Hits are NaN without classes."""
    top1, top5, labels = loss.new_tensor(count_hits(outputs, targets), dtype=torch.float64)
    return torch.stack([loss.detach(), top1 / labels, top5 / labels, labels**0]) * length(targets)
