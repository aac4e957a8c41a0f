"""`--dataset text` and `manual`: sequences of tokens, of which the last ones are held out.

The split has the order of the `files`, a checksum of the `corpus` of tokens that they make in that order,
and the `boundary`, which is the place of the first token that is held out.
"""

import argparse
import mimetypes
import os
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourways.data.sets import Sets, Split
from fourways.data.tokens import TokenFile, cache_folder, find_tokenizer, tokenize
from fourways.data.tree import TENTH, TRAINING_NAMES, VALIDATION_NAMES, code_of, scan
from fourways.errors import UserError
from fourways.files import write_text

SEQ_LENGTH = 128
MOST_HELD_OUT = 1 << 20  # tokens, of a file's last tenth
SHORT_FILE = 1 << 16  # bytes; only a shorter file may be held out whole by chance
MEDIA = ("image", "audio", "video", "font")
BINARY = {".zip", ".gz", ".tar", ".pdf", ".epub", ".docx", ".db", ".ini", ".pyc", ".bin", ".pt", ".parquet"}


class Text:
    """Sequences of `length` tokens. The target of each token is the next one."""

    def __init__(self, file: TokenFile, starts: range, first_token: int | None) -> None:
        self.file = file
        self.starts = starts  # of the sequences
        self.length = starts.step
        self.classes = range(file.vocabulary)
        self.first_token = first_token  # that the model expects at the start of a sequence, if there is one

    def __len__(self) -> int:
        return len(self.starts)

    def tokens(self) -> np.ndarray:
        return self.file.read()

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        starts = self.starts.start + indices.numpy() * self.length
        places = starts[:, None] + np.arange(self.length + 1)
        rows = torch.from_numpy(self.tokens()[places].astype(np.int64))
        if self.first_token is not None:
            rows[:, 0] = self.first_token
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


class Found(NamedTuple):
    """What --data-dir holds."""

    files: dict[str, Path]  # by their paths within it, in the order of those
    notices: list[str]


def load(args: argparse.Namespace, earlier: Split) -> Sets:
    found = find_files(args)
    tokenizer = find_tokenizer(args.model)
    length = args.seq_length or SEQ_LENGTH
    split, file = follow(earlier, found, tokenizer) or choose_split(found, tokenizer, length)

    total = file.ends[-1]
    starts = range(split["boundary"] % length, total - length, length)
    trained = min(split["boundary"] // length, len(starts) - 1)  # at least one sequence is held out
    if trained < 1:
        raise too_short(total, found)

    name = "bytes" if tokenizer is None else tokenizer.name_or_path
    first_token = first_token_of(tokenizer)
    return Sets(
        Text(file, starts[:trained], first_token),
        Text(file, starts[trained:], first_token),
        description={"tokenizer": name, "seq_length": length, "corpus": split["corpus"]},
        split=split,
        notices=[f"{total:,} tokens ({name}) in sequences of {length}", *found.notices],
    )


def too_short(tokens: int, found: Found) -> UserError:
    message = f"the text has {tokens:,} tokens, too few to train on: give more, or lower --seq-length."
    return UserError(" ".join([message, *found.notices]))


def first_token_of(tokenizer: Any) -> int | None:
    token = getattr(tokenizer, "bos_token_id", None)
    if token is not None and tokenizer.encode("a")[0] == token:
        return token
    return None


# Which tokens are held out.


def follow(earlier: Split, found: Found, tokenizer: Any) -> tuple[Split, TokenFile] | None:
    """The earlier run's split and its tokens, if that run had this same text."""
    if set(earlier.get("files", [])) != found.files.keys():
        return None
    file = tokenize([found.files[name] for name in earlier["files"]], tokenizer)
    return (earlier, file) if corpus_of(file) == earlier["corpus"] else None


def choose_split(found: Found, tokenizer: Any, length: int) -> tuple[Split, TokenFile]:
    """A file's own name and size decide if it is held out, so more files never move one into validation.

    Unless a file is named for validation, the last tenth of the largest of the others is held out too.
    """
    trained = []
    held_out = []
    for name, path in found.files.items():
        if len(found.files) > 1 and is_held_out(name, path):
            held_out.append(name)
        else:
            trained.append(name)
    trained.sort(key=lambda name: found.files[name].stat().st_size)
    names = trained + held_out
    file = tokenize([found.files[name] for name in names], tokenizer)
    if not trained:
        raise too_short(0, found)

    start, end = [0, *file.ends][len(trained) - 1 : len(trained) + 1]  # of the largest training file
    is_named = any(split_named(name) in VALIDATION_NAMES for name in held_out)
    boundary = find_boundary(start, end, length, hold_out_tenth=not is_named)
    return {"files": names, "corpus": corpus_of(file), "boundary": boundary}, file


def find_boundary(start: int, end: int, length: int, hold_out_tenth: bool) -> int:
    """Where training ends between `start` and `end`, after a whole number of sequences."""
    predicted = end - start - 1  # the first token is nobody's target
    sequences = predicted // length
    if hold_out_tenth:
        sequences -= max(1, min(predicted // 10, MOST_HELD_OUT) // length)
    return start + sequences * length


def corpus_of(file: TokenFile) -> str:
    """The number of tokens, and a checksum of some 65,000 of them."""
    total = file.ends[-1]
    sample = file.read()[:: 1 + total // 65536].tobytes() if total else b""
    return f"{total}-{zlib.crc32(sample):x}"


def is_held_out(name: str, path: Path) -> bool:
    if word := split_named(name):
        return word in VALIDATION_NAMES
    return path.stat().st_size < SHORT_FILE and code_of(name) < TENTH


def split_named(name: str) -> str:
    """The last word of a path, such as wiki.valid.txt or test/1.txt, that names a split."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        if word in TRAINING_NAMES + VALIDATION_NAMES:
            return word
    return ""


# Finding the files.


def find_files(args: argparse.Namespace) -> Found:
    root = Path(args.data_dir).expanduser()
    if args.dataset == "manual":
        root = cache_folder() / "manual.txt"
        write_text(root, "\n".join(topics.values()))
    if root.is_file():
        return Found({".": root}, [])

    tree = scan(root, wanted=is_text)
    paths = sorted(Path(file) for file in tree.files if os.path.isfile(file))
    notices = []
    if tree.others:
        notices.append(
            "files left out, as they are not text or are the output of runs: "
            f"{len(tree.others):,}, such as {tree.others[0]}"
        )
    found = Found({str(path.relative_to(root)): path for path in paths}, notices)
    if not paths:
        raise too_short(0, found)
    return found


def is_text(name: str) -> bool:
    kind, _ = mimetypes.guess_type(name)
    is_media = kind is not None and kind.startswith(MEDIA)
    return not is_media and Path(name).suffix.lower() not in BINARY and name != "plan.json"
