"""Finding held-out pictures and text that are in the training data too. The answers are cached."""

import hashlib
import os
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fourways.data.sets import Copies
from fourways.data.tokens import Stream, dtype_for, remembered
from fourways.machine import in_threads

TRAINED_AT_ONCE = 1 << 20  # tokens
HELD_OUT_AT_ONCE = 1 << 25
MOST_COPIED = 0.25  # of a sequence's tokens, if it is to be scored


# Pictures.


def among_files(trained: list[str], held_out: list[str]) -> Copies:
    """Equal files have equal sizes, so few are opened, and fewer still are read whole."""
    sizes = {}
    facts = hashlib.sha256(os.fsencode(f"{os.getcwd()} {len(trained)}"))
    for path in trained + held_out:
        status = os.stat(path)
        sizes[path] = status.st_size
        facts.update(os.fsencode(f"{path} {status.st_size} {status.st_ctime_ns}"))

    def middle(path: str) -> int:
        with open(path, "rb", buffering=0) as file:
            file.seek(sizes[path] // 2)
            return hash((sizes[path], file.read(1024)))

    def whole(path: str) -> bytes:
        return hashlib.sha256(Path(path).read_bytes()).digest()

    def find() -> Copies:
        originals = trained
        copies = held_out
        for mark_of in sizes.get, middle, whole:
            marks = {path: mark_of(path) for path in originals + copies}
            shared = {marks[path] for path in originals} & {marks[path] for path in copies}
            originals = [path for path in originals if marks[path] in shared]
            copies = [path for path in copies if marks[path] in shared]
        if not copies:
            return Copies([])
        original = next(path for path in originals if marks[path] == marks[copies[0]])
        found = set(copies)
        numbers = [number for number, path in enumerate(held_out) if path in found]
        return Copies(numbers, f"{copies[0]}, which equals {original}")

    return Copies(*remembered(facts.digest(), find))


def among_images(trained: np.ndarray, held_out: np.ndarray) -> Copies:
    """For a set that is small enough to lie in memory."""
    originals = {hashlib.sha256(image.tobytes()).digest(): number for number, image in enumerate(trained)}
    found = [originals.get(hashlib.sha256(image.tobytes()).digest()) for image in held_out]
    numbers = [number for number, original in enumerate(found) if original is not None]
    if not numbers:
        return Copies([])
    return Copies(numbers, f"test image {numbers[0]}, which equals training image {found[numbers[0]]}")


# Text.


def among_sequences(trained: Stream, held_out: Stream, length: int, corpus: str) -> Copies:
    """A token is copied if it lies in a window that is in the training text too. `corpus` is a checksum.

    A window has 32 bytes, or 16 of a tokenizer's tokens. Shorter ones are equal by chance.
    """
    width = 32 if trained.file.vocabulary <= 256 else 16

    def find() -> Copies:
        is_copied = np.zeros(len(held_out), bool)
        example = ""
        for start in range(0, len(held_out) - width + 1, HELD_OUT_AT_ONCE):
            hashes = hash_windows(held_out, start, HELD_OUT_AT_ONCE, width, step=1)
            places, original = search(trained, hashes, width)
            for offset in range(width):
                is_copied[start + places + offset] = True
            if len(places) and not example:
                here = held_out.source_at(start + places[0])
                example = f"text in {here}, which repeats some in {trained.source_at(original)}"
        sequences = (len(held_out) - 1) // length
        shares = is_copied[1 : 1 + sequences * length].reshape(sequences, length).mean(1)
        return Copies(np.flatnonzero(shares > MOST_COPIED).tolist(), example)

    facts = (corpus, trained.file, trained.spans.tolist(), held_out.spans.tolist(), length)
    return Copies(*remembered(facts, find))


def hash_windows(stream: Stream, start: int, count: int, width: int, step: int) -> np.ndarray:
    """A hash of every `step`-th of the `count` windows from `start` on."""
    dtype = dtype_for(stream.file.vocabulary)
    words = width * dtype.itemsize // 8  # a window is hashed eight bytes at a time
    factors = np.random.default_rng(0).integers(2**64, size=words, dtype=np.uint64) | 1
    tokens = stream.between(start, start + count + width - 1).astype(dtype, copy=False)
    windows = sliding_window_view(tokens, width)[::step]
    return np.einsum("ij,j->i", windows.view(np.uint64), factors)


def search(trained: Stream, hashes: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Which of these windows are in the training text, and where it has the first of them."""
    distinct, which = np.unique(hashes, return_inverse=True)
    # A table of the hashes' first bits rules out most windows far more quickly than a binary search can.
    bits = len(distinct).bit_length() + 3
    shift = np.uint64(64 - bits)
    may_occur = np.zeros(1 << bits, bool)
    may_occur[distinct >> shift] = True
    step = width // 4  # a copied passage has many windows, so we can skip most

    def search_piece(start: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of the distinct hashes this piece of the training text has, and where."""
        own = hash_windows(trained, start, TRAINED_AT_ONCE, width, step)
        candidates = np.flatnonzero(may_occur.take((own >> shift).view(np.int64)))
        candidates = candidates[own[candidates].argsort()]  # in order, the binary searches stay in the cache
        nearest = np.searchsorted(distinct, own[candidates]) % len(distinct)
        are_equal = distinct[nearest] == own[candidates]
        return nearest[are_equal], start + step * candidates[are_equal]

    originals = np.full(len(distinct), -1)
    starts = range(0, len(trained) - width + 1, TRAINED_AT_ONCE)
    for found, places in in_threads(search_piece, starts):
        originals[found] = places
    places = np.flatnonzero(originals[which] >= 0)
    return places, int(originals[which[places[0]]]) if len(places) else -1
