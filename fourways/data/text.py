"""`--dataset text`: a file or a folder of them, as tokens in a file that is mapped into memory."""

import argparse
import functools
import hashlib
import json
import mimetypes
import os
import re
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from fourways.data import hub
from fourways.data.tree import scan
from fourways.errors import UserError
from fourways.files import write_atomically
from fourways.flags import model_kind
from fourways.user_code import load_function

SEQ_LENGTH = 128
PIECE = 1 << 16  # characters that are tokenized at once
MOST_HELD_OUT = 1 << 20  # tokens
MEDIA = ("image", "audio", "video", "font")
RECORDS = (".jsonl", ".ndjson")
# A folder that holds one of these is a run, a comparison or a plan.
RUN_MARKS = (".job", "metrics.jsonl", "absent.json", "plan.json", "one-process", "repeat-1")
BINARY = {".zip", ".gz", ".tar", ".pdf", ".epub", ".docx", ".db", ".ini", ".pyc", ".bin", ".pt", ".parquet"}


class Text:
    """Sequences of `length` tokens. The target of each token is the next one."""

    notices: list[str]
    description: dict[str, Any]

    def __init__(self, path: Path, runs: range, length: int, vocabulary: int, start: int | None) -> None:
        self.path = path
        self.file = path.open("rb")  # held open, so that this process survives a clean-up of the cache
        weakref.finalize(self, self.file.close)
        self.runs = runs
        self.length = length
        self.classes = range(vocabulary)
        self.start = start  # the token that the model expects first, if there is one

    def __len__(self) -> int:
        return len(self.runs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": self.path}  # a loader worker that is not forked opens it by name

    def tokens(self) -> np.ndarray:
        """Mapped anew each time, so that the pages of earlier batches do not stay with us."""
        return np.memmap(self.file, np.min_scalar_type(self.classes[-1]), "r")

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        starts = (indices.numpy() + self.runs.start) * self.length
        rows = torch.from_numpy(self.tokens()[starts[:, None] + np.arange(self.length + 1)].astype(np.int64))
        if self.start is not None:
            rows[:, 0] = self.start
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def find_files(root: Path, out: str | None) -> tuple[list[Path], list[str]]:
    """The text files, and those that are left out: other kinds, __pycache__ and its like, and runs."""
    if root.is_file():
        return [root], []

    @functools.cache
    def is_left_out(folder: Path) -> bool:
        is_own = out and folder.resolve() == Path(out).expanduser().resolve()
        if is_own or any((folder / mark).exists() for mark in RUN_MARKS):
            return True
        return folder != root and (folder.name.startswith("__") or is_left_out(folder.parent))

    tree = scan(root, is_text)
    files = {path for path in map(Path, tree.files) if path.is_file() and not is_left_out(path.parent)}
    return sorted(files), tree.others + [name for name in tree.files if Path(name) not in files]


def is_text(name: str) -> bool:
    kind = mimetypes.guess_type(name)[0] or ""
    return Path(name).suffix.lower() not in BINARY and not kind.startswith(MEDIA)


def pieces(path: Path) -> Iterator[str]:
    """The text in chunks that end between words, so that no token is split."""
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


def records(path: Path) -> Iterator[str]:
    """The `text` of each line of a .jsonl file."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.decode("utf-8-sig").strip() else {"text": ""}
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number}, is not JSON in UTF-8 ({error}): fix or remove it"
                ) from None
            if not isinstance(record, dict) or not isinstance(record.get("text"), str):
                remedy = "for prompts and answers, or chat messages, see examples/instructions.py"
                raise UserError(f'{path}, line {number}, has no string called "text": {remedy}')
            yield record["text"]


def documents(files: list[Path]) -> Iterator[Iterable[str]]:
    """Each is given in pieces."""
    for path in files:
        if path.suffix.lower() in RECORDS:
            yield from ([text] for text in records(path) if text)
        else:
            yield pieces(path)


def find_tokenizer(model: str) -> Any:
    """A pretrained model's, or what `tokenizer()` in the model's file returns. None means bytes."""
    if model_kind(model) != "file":
        return hub.tokenizer(model) if model_kind(model) == "hf" else None
    function = load_function("--model", model.rpartition(":")[0] + ":tokenizer", required=False)
    return function and function()


def tokenize(files: list[Path], tokenizer: Any, dtype: np.dtype) -> Path:
    """The file of tokens. It is made once a machine, and again when the text or the tokenizer changes."""
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    # A fast tokenizer's description has its normaliser and its merges too.
    rules = tokenizer and (
        tokenizer.backend_tokenizer.to_str()
        if hasattr(tokenizer, "backend_tokenizer")
        else sorted(tokenizer.get_vocab().items())
    )
    between = getattr(tokenizer, "eos_token", None) or "\n"
    name = hashlib.sha256(repr((stamps, rules, between)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourways"

    def write(file: IO[bytes]) -> None:
        def append(text: str) -> None:
            if tokenizer is None:
                file.write(text.encode(errors="replace"))
            else:
                tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                file.write(np.array(tokens, dtype).tobytes())

        for number, document in enumerate(documents(files)):
            append(between if number else "")
            for text in document:
                append(text)

    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{name}.tokens").exists():
        write_atomically(path, write)
    return path


def load(args: argparse.Namespace) -> tuple[Text, Text]:
    files, others = find_files(Path(args.data_dir).expanduser(), args.out)
    left_out = ""
    if others:
        left_out = (
            f"files left out, as they are not text or are a run's output: {len(others):,}, "
            f"such as {', '.join(others[:3])}"
        )
    tokenizer = find_tokenizer(args.model)
    vocabulary = 256 if tokenizer is None else len(tokenizer)
    dtype = np.min_scalar_type(vocabulary - 1)
    path = tokenize(files, tokenizer, dtype)
    length = args.seq_length or SEQ_LENGTH
    tokens = path.stat().st_size // dtype.itemsize
    runs = (tokens - 1) // length
    if runs < 2:
        raise UserError(
            f"--data-dir {args.data_dir} has {tokens:,} tokens, too few for two sequences of "
            f"--seq-length {length}: give more text, or lower that. {left_out}"
        )
    held_out = max(1, min(runs // 10, MOST_HELD_OUT // length))
    start = getattr(tokenizer, "bos_token_id", None)
    start = start if start is not None and tokenizer.encode("a")[0] == start else None
    train, validation = (
        Text(path, part, length, vocabulary, start)
        for part in (range(runs - held_out), range(runs - held_out, runs))
    )
    name = "bytes" if tokenizer is None else tokenizer.name_or_path
    checksum = zlib.crc32(
        train.tokens()[:: 1 + tokens // 65536].tobytes()
    )  # so that a resume knows the corpus
    train.description = {"tokenizer": name, "seq_length": length, "corpus": f"{tokens}-{checksum:x}"}
    train.notices = [
        f"{tokens:,} tokens ({name}) in sequences of {length}; the end is held out",
        *filter(None, [left_out]),
    ]
    return train, validation
