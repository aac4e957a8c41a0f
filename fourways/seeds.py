"""Every random choice has a seed that follows from --seed, so a checkpoint needs no random state."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
