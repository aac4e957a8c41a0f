"""Every random choice has a seed that follows from --seed, so a checkpoint needs no random state."""

import random
import zlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


def seed_all(seed: int) -> None:
    """Seed the generators on the CPU: torch's, Python's and numpy's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Leaving this context restores the random state of the CPU and of the device."""
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type)
