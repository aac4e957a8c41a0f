"""`--dataset text` and `manual`: text, as tokens in a file that is mapped into memory."""

import argparse
import hashlib
import itertools
import json
import mimetypes
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from fourways.data import hub
from fourways.data.tree import TENTH, TRAINING_NAMES, VALIDATION_NAMES, code_of, scan
from fourways.errors import UserError
from fourways.files import write_atomically, write_text
from fourways.flags import model_kind
from fourways.user_code import load_function

SEQ_LENGTH = 128
PIECE = 1 << 16  # characters that are tokenized at once
MOST_HELD_OUT = 1 << 20  # tokens
MEDIA = ("image", "audio", "video", "font")
SHORT_FILE = 1 << 16  # bytes; only a shorter file may be held out whole by chance
RECORDS = (".jsonl", ".ndjson", ".json")
BINARY = {".zip", ".gz", ".tar", ".pdf", ".epub", ".docx", ".db", ".ini", ".pyc", ".bin", ".pt", ".parquet"}


class Text:
    """Sequences of `length` tokens. The target of each token is the next one."""

    notices: list[str]
    description: dict[str, Any]
    old_split: bool

    def __init__(self, path: Path, runs: range, vocabulary: int, start: int | None) -> None:
        self.path = path
        self.runs = runs  # where each sequence starts
        self.length = runs.step
        self.classes = range(vocabulary)
        self.start = start  # the token that the model expects first, if there is one

    def __len__(self) -> int:
        return len(self.runs)

    def tokens(self) -> np.ndarray:
        """Mapped anew each time, so that the pages of earlier batches do not stay with us."""
        return np.memmap(self.path, np.min_scalar_type(self.classes[-1]), "r")

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        starts = indices.numpy() * self.length + self.runs.start
        rows = torch.from_numpy(self.tokens()[starts[:, None] + np.arange(self.length + 1)].astype(np.int64))
        if self.start is not None:
            rows[:, 0] = self.start
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def find_files(root: Path) -> tuple[list[Path], list[str]]:
    """The text files, and those that are left out as they are of other kinds."""
    if root.is_file():
        return [root], []
    tree = scan(root, is_text)
    return sorted(filter(Path.is_file, map(Path, tree.files))), tree.others


def split_named(name: str) -> str:
    """The last word of a path, such as wiki.valid.txt or test/1.txt, that names a split."""
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in TRAINING_NAMES + VALIDATION_NAMES), "")


def arrange(files: list[Path], root: Path) -> tuple[list[list[Path]], bool]:
    """[The training files but the largest, the largest, the held-out files], and if names gave the split.

    A file's own name and size decide if it is held out. So more files never move text into validation.
    """
    trained: list[Path] = []
    held_out: list[Path] = []
    named = False
    for path in files:
        split = split_named(name := str(path.relative_to(root)))
        named |= split in VALIDATION_NAMES
        by_chance = not split and path.stat().st_size < SHORT_FILE and code_of(name) < TENTH
        (held_out if split in VALIDATION_NAMES or by_chance else trained).append(path)
    trained.sort(key=os.path.getsize)
    return [trained[:-1], trained[-1:], held_out], named


def is_text(name: str) -> bool:
    kind = mimetypes.guess_type(name)[0] or ""
    return Path(name).suffix.lower() not in BINARY and not kind.startswith(MEDIA) and name != "plan.json"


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
    """The `text` of each line of a file of JSON lines."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            try:
                text = json.loads(line)["text"] if line.strip() else ""
                text.encode()  # this fails for what was not UTF-8, and for half of a surrogate pair
            except Exception as error:
                raise UserError(
                    f'{path}, line {number}, is not a {{"text": "..."}} in UTF-8 ({error!r:.80}): fix '
                    "or remove it. For prompts and answers, or chat messages, see examples/instructions.py"
                ) from None
            yield text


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


def cache_folder() -> Path:
    """Only its owner may look into it, as the text may be private."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fourways")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def tokenize(groups: list[list[Path]], tokenizer: Any, dtype: np.dtype) -> tuple[Path, list[int]]:
    """The file of tokens, and where each group ends in it. It is made once for each text and tokenizer."""
    # A fast tokenizer's description has its normaliser and its merges too.
    rules = tokenizer and (
        tokenizer.backend_tokenizer.to_str()
        if hasattr(tokenizer, "backend_tokenizer")
        else sorted(tokenizer.get_vocab().items())
    )
    between = getattr(tokenizer, "eos_token", None) or "\n"
    shapes = [[(path.suffix, path.stat().st_size) for path in group] for group in groups]
    key = hashlib.sha256(repr((shapes, rules, between)).encode())
    for path in itertools.chain(*groups):
        with path.open("rb") as source:
            while block := source.read(1 << 20):
                key.update(block)
    path = cache_folder() / f"{key.hexdigest()[:24]}.tokens"
    index = path.with_suffix(".json")

    def write(file: IO[bytes]) -> None:
        ends = []
        separator = ""
        for group in groups:
            for document in documents(group):
                for text in itertools.chain([separator], document):
                    if tokenizer is None:
                        file.write(text.encode())
                    else:
                        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                        file.write(np.array(tokens, dtype).tobytes())
                separator = between
            ends.append(file.tell() // dtype.itemsize)
        write_text(index, json.dumps(ends))

    if not (path.exists() and index.exists()):
        print("tokenising the text, which happens once", flush=True)
        write_atomically(path, write)
    return path, json.loads(index.read_text())


def load(args: argparse.Namespace, origin: dict[str, Any]) -> tuple[Text, Text]:
    """`origin` is what is known of the run that this one continues."""
    root = Path(args.data_dir).expanduser()
    if args.dataset == "manual":
        write_text(root := cache_folder() / "manual.txt", "\n".join(topics.values()))
    files, others = find_files(root)
    left_out = [
        f"files left out, as they are not text or are the output of runs: {len(others):,}, such as {one}"
        for one in others[:1]
    ]
    # Under the old split, the end of all the files together is held out.
    old_split = bool(origin.get("old_split"))
    groups, named = ([[], files, []], False) if old_split or len(files) < 2 else arrange(files, root)
    tokenizer = find_tokenizer(args.model)
    vocabulary = 256 if tokenizer is None else len(tokenizer)
    path, (start, end, tokens) = tokenize(groups, tokenizer, np.min_scalar_type(vocabulary - 1))

    # The last tenth of the largest file is held out too, unless names gave the split.
    length = args.seq_length or SEQ_LENGTH
    runs = range(start % length, tokens - length, length)
    tail = 0 if named else max(1, min((end - start - 1) // 10, MOST_HELD_OUT) // length)
    trained = min((end - runs.start - 1) // length - tail, len(runs) - 1)
    if trained < 1:
        raise UserError(
            f"the text has {end:,} tokens, too few to train on: give more, or lower --seq-length. "
            + "".join(left_out)
        )
    first = getattr(tokenizer, "bos_token_id", None)
    first = first if first is not None and tokenizer.encode("a")[0] == first else None
    train = Text(path, runs[:trained], vocabulary, first)
    corpus = f"{tokens}-{zlib.crc32(train.tokens()[:: 1 + tokens // 65536].tobytes()):x}"
    if old_split and origin.get("corpus", corpus) != corpus:  # those weights have learnt another text
        return load(args, {})
    name = "bytes" if tokenizer is None else tokenizer.name_or_path
    train.description = {"tokenizer": name, "seq_length": length, "corpus": corpus}
    train.old_split = old_split
    train.notices = [f"{tokens:,} tokens ({name}) in sequences of {length}", *left_out]
    return train, Text(path, runs[trained:], vocabulary, first)
