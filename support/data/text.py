"""`--dataset text`: a file or a folder of them, as tokens in a file that is mapped into memory."""

from __future__ import annotations

import argparse
import hashlib
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ..core import UserError
from ..files import write_atomically
from ..flags import model_kind
from ..neighbours import load_function
from . import hub
from .tree import scan

SEQ_LENGTH = 128
PIECE = 1 << 16  # characters that are tokenized at once
MOST_HELD_OUT = 1 << 20  # tokens
MEDIA = ("image", "audio", "video", "font")
BINARY = {".zip", ".gz", ".tar", ".pdf", ".epub", ".docx", ".db", ".ini", ".pyc", ".bin", ".pt", ".parquet"}


class Text:
    """Runs of `length` tokens. The target of each token is the next one."""

    def __init__(self, path: Path, runs: range, length: int, vocabulary: int) -> None:
        self.path = path
        self.runs = runs
        self.length = length
        self.classes = range(vocabulary)
        self.notices: list[str] = []
        self.description: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.runs)

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        # Mapped anew each time, so that the pages of earlier batches do not stay with us.
        tokens = np.memmap(self.path, np.min_scalar_type(self.classes[-1]), "r")
        starts = (indices.numpy() + self.runs.start) * self.length
        rows = torch.from_numpy(tokens[starts[:, None] + np.arange(self.length + 1)].astype(np.int64))
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def find_files(root: Path) -> tuple[list[Path], list[str]]:
    """The text files, outside folders such as __pycache__, and the other files."""
    if root.is_file():
        return [root], []
    if not root.is_dir():
        raise UserError(f"--data-dir {root} does not exist: give a text file, or a folder of them")
    tree = scan(root, is_text)
    files = [Path(file) for file in tree.files if "/__" not in os.path.dirname(file[len(str(root)) :])]
    return sorted(filter(Path.is_file, files)), tree.others


def is_text(name: str) -> bool:
    kind = mimetypes.guess_type(name)[0] or ""
    return Path(name).suffix.lower() not in BINARY and not kind.startswith(MEDIA)


def pieces(path: Path) -> Iterator[str]:
    """The text, cut where a word ends, as a token does there too."""
    rest = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.read(PIECE):
                if "\0" in text:
                    raise UnicodeError
                text = rest + text
                last_word = re.match(r".*\S(?= )", text, re.S)
                end = last_word.end() if last_word else len(text)
                yield text[:end]
                rest = text[end:]
    except UnicodeError:
        raise UserError(f"--data-dir: {path} is not UTF-8 text: save it as that, or move it away") from None
    yield rest


def find_tokenizer(model: str) -> Any:
    """A pretrained model's, or what `tokenizer()` in the model's file returns. None means bytes."""
    if model_kind(model) != "file":
        return hub.tokenizer(model) if model_kind(model) == "hf" else None
    function = load_function("--model", model.rpartition(":")[0] + ":tokenizer", required=False)
    return function and function()


def tokenize(files: list[Path], tokenizer: Any, dtype: np.dtype) -> Path:
    """The file of tokens. It is made once a machine, and again when the text or the tokenizer changes."""
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    vocabulary = tokenizer and sorted(tokenizer.get_vocab().items())
    name = hashlib.sha256(repr((stamps, vocabulary)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourways"
    between = getattr(tokenizer, "eos_token", None) or "\n"

    def write(file: IO[bytes]) -> None:
        def append(text: str) -> None:
            if tokenizer is None:
                file.write(text.encode())
            else:
                tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                file.write(np.array(tokens, dtype).tobytes())

        for number, path in enumerate(files):
            append(between if number else "")
            for text in pieces(path):
                append(text)

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        if not (path := folder / f"{name}.tokens").exists():
            write_atomically(path, write)
    return path


def load(args: argparse.Namespace) -> tuple[Text, Text]:
    files, others = find_files(Path(args.data_dir).expanduser())
    tokenizer = find_tokenizer(args.model)
    vocabulary = 256 if tokenizer is None else len(tokenizer)
    dtype = np.min_scalar_type(vocabulary - 1)
    path = tokenize(files, tokenizer, dtype)
    length = args.seq_length or SEQ_LENGTH
    tokens = path.stat().st_size // dtype.itemsize
    runs = (tokens - 1) // length
    if runs < 2:
        raise UserError(
            f"--data-dir {args.data_dir} has {tokens:,} tokens, too few for two runs of "
            f"--seq-length {length}: give more text, or lower that"
        )
    held_out = max(1, min(runs // 10, MOST_HELD_OUT // length))
    train = Text(path, range(runs - held_out), length, vocabulary)
    name = "bytes" if tokenizer is None else tokenizer.name_or_path
    train.description = {"tokenizer": name, "seq_length": length}
    train.notices = [f"{tokens:,} tokens ({name}) in runs of {length}; the end is held out"]
    if others:
        train.notices.append(f"files left out, as they are not text: {len(others):,}, such as {others[0]}")
    return train, Text(path, range(runs - held_out, runs), length, vocabulary)
