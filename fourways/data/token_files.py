"""`--dataset tokens`: a file of tokens for training and one for validation. They are mapped, never copied.

The split has a checksum of the `corpus`, the training sequences that --dataset-size has `chosen`, and the
validation's sequences that are `copies` of training text.
"""

import argparse
import os
import zlib
from pathlib import Path

import numpy as np
import torch

from fourways.data import copies
from fourways.data.sets import Copies, Sets, Split, choose_samples
from fourways.data.text import SEQ_LENGTH, Text
from fourways.data.tokens import Stream, TokenFile, remembered
from fourways.data.tree import TRAINING_NAMES, VALIDATION_NAMES, is_visible, splits_in
from fourways.errors import UserError
from fourways.flags import MOST_CLASSES
from fourways.machine import in_threads

SUFFIXES = (".bin", ".npy")
READ_AT_ONCE = 1 << 22  # tokens; the checksum that checkpoints keep depends on this


def load(args: argparse.Namespace, earlier: Split, continues: bool) -> Sets:
    root = Path(args.data_dir).expanduser()
    length = args.seq_length or SEQ_LENGTH
    files = [open_file(find_file(root, names), length) for names in (TRAINING_NAMES, VALIDATION_NAMES)]
    surveys = [survey(file) for file in files]
    for file, (largest, _) in zip(files, surveys, strict=True):
        if largest >= (args.num_classes or MOST_CLASSES):
            raise UserError(
                f"{file.path} has the token {largest}, which is outside the vocabulary of "
                f"{args.num_classes or MOST_CLASSES}: check --num-classes, and that a .bin file holds uint16"
            )
    vocabulary = 1 + max(largest for largest, _ in surveys)
    corpus = " ".join(checksum for _, checksum in surveys)
    trained, held_out = (Stream(file._replace(vocabulary=vocabulary), [[0, file.ends[-1]]]) for file in files)

    if continues and corpus == earlier.get("corpus"):  # the job refuses any other
        repeated = Copies(earlier["copies"].tolist())
    else:
        repeated = copies.among_sequences(trained, held_out, length, corpus)
    train = Text(trained, length, first_token=None, left_out=[])
    return Sets(
        train,
        Text(held_out, length, first_token=None, left_out=repeated.numbers),
        description={"seq_length": length, "corpus": corpus},
        split={
            "corpus": corpus,
            "copies": torch.tensor(repeated.numbers, dtype=torch.int64),
            "chosen": choose_samples(len(train), args.dataset_size, earlier, continues),
        },
        notices=[
            f"{len(trained):,} tokens up to {vocabulary - 1}, in sequences of {length}",
            *repeated.notices(),
        ],
    )


def find_file(root: Path, names: tuple[str, ...]) -> Path:
    """The file that has the first of these names that any has."""
    paths = [
        path for path in sorted(root.glob("*")) if path.suffix.lower() in SUFFIXES and is_visible(path.name)
    ]
    for name in names:
        found = [path for path in paths if splits_in(path.stem) == [name]]
        if len(found) > 1:
            raise UserError(
                f"--data-dir has both {found[0].name} and {found[1].name}: join them, or keep one"
            )
        if found:
            return found[0]
    raise UserError(f"--data-dir must be a folder with {names[0]}.bin or {names[0]}.npy, and {root} is not")


def open_file(path: Path, length: int) -> TokenFile:
    """Its vocabulary is not known yet."""
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise UserError(f"cannot read {path} ({error}): write it with numpy.save") from None
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise UserError(
                f"{path} holds {array.dtype} of shape {array.shape}: save one row of whole numbers"
            )
        file = TokenFile(path, 0, [len(array)], [str(path)], array.dtype, array.offset)
    elif size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it is not uint16: write it again, whole")
    else:
        file = TokenFile(path, 0, [size // 2], [str(path)], np.dtype("<u2"))
    if file.ends[-1] <= length:
        raise UserError(f"{path} has {file.ends[-1]} tokens, too few for a sequence: lower --seq-length")

    # Wider numbers in a .bin file would pass for tokens, each followed by a zero or a very small number.
    start = file.read()[:4096]
    if file.offset == 0 and len(start) > 64 and start[1::2].max() < 4 <= start[::2].max():
        raise UserError(
            f"{path} seems to hold wider numbers than uint16: save those as .npy, with numpy.save"
        )
    return file


def survey(file: TokenFile) -> tuple[int, str]:
    """The largest token, and a checksum of all. A file is read once, unless it changes."""

    def read_piece(start: int) -> tuple[int, int]:
        tokens = file.read()[start : start + READ_AT_ONCE]
        if tokens.dtype.kind == "i" and tokens.min() < 0:
            raise UserError(f"{file.path} has the token {tokens.min()}, which is outside any vocabulary")
        return int(tokens.max()), zlib.crc32(tokens.data)

    def read() -> tuple[int, str]:
        print(f"reading {file.path}, which happens once", flush=True)
        maxima, checksums = zip(*in_threads(read_piece, range(0, file.ends[-1], READ_AT_ONCE)), strict=True)
        return max(maxima), f"{file.ends[-1]}-{zlib.crc32(repr(checksums).encode()):x}"

    status = file.path.stat()
    largest, checksum = remembered((os.path.abspath(file.path), status.st_size, status.st_ctime_ns), read)
    return largest, checksum
