"""The bytes that one rank sends in a step."""


def all_reduce(size: float, ranks: float) -> float:
    """A ring passes each of its `ranks` pieces on twice: to be summed, and then to be shared."""
    return 2 * size * (ranks - 1) / ranks


def sparse_exchange(size: float, ranks: float, ratio: float, half_values: bool) -> float:
    """DGC's, for `size` bytes of float32 weights. An entry is an index and a value, and goes to each peer."""
    return min(size * ratio * (1.5 if half_values else 2) * (ranks - 1), all_reduce(size, ranks))
