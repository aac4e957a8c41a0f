"""`--dataset text` and `manual`: sequences of tokens, of which some are held out.

The split has the order of the `files`, a checksum of the `corpus` of tokens that they make in that order,
and the spans of those tokens that are `trained` on and `held_out`. It also has the training sequences that
--dataset-size has `chosen`, and the held-out ones that are `copies` of training text.
"""

import argparse
import mimetypes
import os
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourways.data import copies
from fourways.data.sets import Copies, Sets, Split, choose_samples
from fourways.data.tokens import Stream, TokenFile, cache_folder, find_tokenizer, tokenize
from fourways.data.tree import VALIDATION_NAMES, scan, splits_in
from fourways.errors import UserError
from fourways.files import write_text

SEQ_LENGTH = 128
MOST_HELD_OUT = 1 << 20  # tokens, of a file's last tenth
TABLES = (".csv", ".tsv")
MEDIA = ("image", "audio", "video", "font")
BINARY = {".zip", ".gz", ".tar", ".pdf", ".epub", ".docx", ".db", ".ini", ".pyc"}
BINARY |= {".bin", ".npy", ".pt", ".parquet"}


class Text:
    """Sequences of `length` tokens. The target of each token is the next one."""

    def __init__(self, stream: Stream, length: int, first_token: int | None, left_out: list[int]) -> None:
        self.stream = stream
        self.length = length
        self.classes = range(stream.file.vocabulary)
        self.first_token = first_token  # that the model expects at the start of a sequence, if there is one
        self.gaps = np.array(left_out, int) - np.arange(len(left_out))  # the sequences kept before each

    def __len__(self) -> int:
        return max(0, len(self.stream) - 1) // self.length - len(self.gaps)

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        numbers = indices.numpy() + np.searchsorted(self.gaps, indices.numpy(), "right")
        places = numbers[:, None] * self.length + np.arange(self.length + 1)
        rows = torch.from_numpy(self.stream.at(places).astype(np.int64))
        if self.first_token is not None:
            rows[:, 0] = self.first_token
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


class Found(NamedTuple):
    """What --data-dir holds."""

    files: dict[str, Path]  # by their paths within it, in the order of those
    notices: list[str]


def load(args: argparse.Namespace, earlier: Split, continues: bool) -> Sets:
    found = find_files(args)
    tokenizer = find_tokenizer(args.model)
    length = args.seq_length or SEQ_LENGTH
    split, file = choose_split(found, tokenizer, length, earlier)
    trained = Stream(file, split["trained"])
    held_out = Stream(file, split["held_out"])
    if min(len(trained), len(held_out)) <= length:
        raise too_short(file.ends[-1], found)

    if continues and split["corpus"] == earlier.get("corpus"):  # the job refuses any other
        repeated = Copies(earlier["copies"].tolist())
    else:
        repeated = copies.among_sequences(trained, held_out, length, split["corpus"])
    first_token = first_token_of(tokenizer)
    train = Text(trained, length, first_token, left_out=[])
    split["copies"] = torch.tensor(repeated.numbers, dtype=torch.int64)
    split["chosen"] = choose_samples(len(train), args.dataset_size, earlier, continues)

    name = "bytes" if tokenizer is None else tokenizer.name_or_path
    return Sets(
        train,
        Text(held_out, length, first_token, left_out=repeated.numbers),
        description={"tokenizer": name, "seq_length": length, "corpus": split["corpus"]},
        split=split,
        notices=[
            f"{file.ends[-1]:,} tokens ({name}) in sequences of {length}",
            *found.notices,
            *repeated.notices(),
        ],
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


def choose_split(found: Found, tokenizer: Any, length: int, earlier: Split) -> tuple[Split, TokenFile]:
    """Files that are named for validation are held out. If there are none, the last tenth of each file is.

    So more files never move text into validation. Those that an earlier run had stay divided as they were.
    """
    kept = earlier.get("files", [])
    if not (kept and found.files.keys() >= set(kept)):
        kept = []
    known = set(kept)
    new = [name for name in found.files if name not in known]
    for name in new:
        require_no_table(found.files[name])
    file = tokenize([found.files[name] for name in kept + new], tokenizer)
    if kept and corpus_of(file, len(kept)) != earlier["corpus"]:
        return choose_split(found, tokenizer, length, earlier={})

    trained = earlier["trained"].tolist() if kept else []
    held_out = earlier["held_out"].tolist() if kept else []
    is_held_out = {name: len(found.files) > 1 and is_named_for_validation(name) for name in new}
    has_validation_files = any(is_held_out.values())
    starts = [0, *file.ends]
    for number, name in enumerate(new, len(kept)):
        start, end = starts[number : number + 2]
        if has_validation_files:
            (held_out if is_held_out[name] else trained).append([start, end])
        elif end - start > 10 * length:
            boundary = find_boundary(start, end, length)
            trained.append([start, boundary + 1])  # the last token is only a target
            held_out.append([boundary, end])
        else:
            boundary = end - (end - start) // 10
            trained.append([start, boundary])
            held_out.append([boundary, end])

    is_tiny = sum(end - start for start, end in held_out) <= length
    if is_tiny and not (kept or has_validation_files):  # a tenth is less than one sequence
        boundary = max(0, find_boundary(0, file.ends[-1], length))
        trained = [[0, boundary + 1]]
        held_out = [[boundary, file.ends[-1]]]
    if not trained:
        raise UserError("--data-dir: every file is named for validation, so rename those to train on")
    spans = {"trained": torch.tensor(trained), "held_out": torch.tensor(held_out)}
    return {"files": kept + new, "corpus": corpus_of(file, len(file.ends)), **spans}, file


def find_boundary(start: int, end: int, length: int) -> int:
    """Where the last tenth of the tokens from `start` to `end` begins, after a whole number of sequences."""
    predicted = end - start - 1  # the first token is nobody's target
    held_out = max(1, min(predicted // 10, MOST_HELD_OUT) // length)
    return start + (predicted // length - held_out) * length


def corpus_of(file: TokenFile, files: int) -> str:
    """The number of tokens in the first `files` files, and a checksum of some 65,000 of them."""
    total = file.ends[files - 1]
    sample = file.read()[: total : 1 + total // 65536].tobytes() if total else b""
    return f"{total}-{zlib.crc32(sample):x}"


def is_named_for_validation(name: str) -> bool:
    """The outermost part of the path that names a split decides, so val/how-to-train.txt is held out."""
    for part in Path(name).parts:
        answers = {word in VALIDATION_NAMES for word in splits_in(part)}
        if len(answers) > 1:
            raise UserError(f"--data-dir: {name} is named for both training and validation: rename it")
        if answers:
            return answers.pop()
    return False


def require_no_table(path: Path) -> None:
    if path.suffix.lower() in TABLES:
        raise UserError(
            f"--data-dir: {path} is a table, whose quotes and other columns would be learnt too. Save its "
            'text as JSON lines of {"text": "..."}, or to learn all of it, rename it from .csv to .txt'
        )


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
    if not paths and any(name.endswith((".bin", ".npy")) for name in tree.others):
        raise UserError("--data-dir has no text: for files of tokens, use --dataset tokens")
    if not paths:
        raise too_short(0, found)
    return found


def is_text(name: str) -> bool:
    kind, _ = mimetypes.guess_type(name)
    is_media = kind is not None and kind.startswith(MEDIA)
    return not is_media and Path(name).suffix.lower() not in BINARY and name != "plan.json"
