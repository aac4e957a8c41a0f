"""From text files to one cached file of tokens."""

import bisect
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fourways.data import hub
from fourways.errors import UserError
from fourways.files import write_atomically, write_text
from fourways.flags import model_kind
from fourways.user_code import load_function

PIECE = 1 << 16  # characters of a file that are tokenized as one text
BATCH = 1 << 20  # characters that are tokenized at once
RECORDS = (".jsonl", ".ndjson", ".json")


class TokenFile(NamedTuple):
    path: Path
    vocabulary: int
    ends: list[int]  # where the tokens of each source end
    sources: list[str]  # the files that they came from
    dtype: np.dtype
    offset: int = 0  # the bytes before the first token

    def read(self) -> np.ndarray:
        """Mapped anew each time, so that the pages of earlier batches do not stay with us."""
        return np.memmap(self.path, self.dtype, "r", self.offset, shape=self.ends[-1])


class Stream:
    """Some spans of a file's tokens, read as if they lay end to end."""

    def __init__(self, file: TokenFile, spans: Any) -> None:
        self.file = file
        self.spans = np.asarray(spans)  # a start and a stop in each row
        self.ends = np.cumsum(self.spans[:, 1] - self.spans[:, 0])  # of the spans, in the stream
        self.shifts = self.spans[:, 1] - self.ends  # from a place in the stream to that in the file

    def __len__(self) -> int:
        return int(self.ends[-1])

    def in_file(self, places: Any) -> Any:
        return places + self.shifts[np.searchsorted(self.ends, places, "right")]

    def source_at(self, place: int) -> str:
        return self.file.sources[bisect.bisect(self.file.ends, self.in_file(place))]

    def at(self, places: np.ndarray) -> np.ndarray:
        return self.file.read()[self.in_file(places)]

    def between(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, len(self))
        first, last = np.searchsorted(self.ends, [start, stop - 1], "right")
        spans = self.spans[first : last + 1].copy()
        spans[0, 0] = self.in_file(start)
        spans[-1, 1] = self.in_file(stop - 1) + 1
        tokens = np.asarray(self.file.read())
        return np.concatenate([tokens[low:high] for low, high in spans])


def dtype_for(vocabulary: int) -> np.dtype:
    return np.min_scalar_type(vocabulary - 1)


def find_tokenizer(model: str) -> Any:
    """A pretrained model's, or what `tokenizer()` in the model's file returns. None means bytes."""
    if model_kind(model) == "hf":
        return hub.tokenizer(model)
    if model_kind(model) == "file":
        file, _, _ = model.rpartition(":")
        if function := load_function("--model", f"{file}:tokenizer", required=False):
            return function()
    return None


def cache_folder() -> Path:
    """Only its owner may look into it, as the text may be private."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fourways")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def remembered(facts: Any, find: Callable[[], Any]) -> Any:
    """What `find` gives, which is cached as JSON. `facts` has all that it depends on."""
    path = cache_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.answer"
    if not path.exists():
        write_text(path, json.dumps(find()))
    return json.loads(path.read_text())


def tokenize(files: list[Path], tokenizer: Any) -> TokenFile:
    """The files' tokens, one after the other. They are written once for each text and tokenizer."""
    vocabulary = 256 if tokenizer is None else len(tokenizer)
    dtype = dtype_for(vocabulary)
    separator = getattr(tokenizer, "eos_token", None) or "\n"  # between two documents
    path = cache_folder() / f"{cache_key(files, tokenizer, separator)}.tokens"
    index = path.with_suffix(".json")

    def encode(texts: list[str]) -> list[bytes]:
        if tokenizer is None:
            return [text.encode() for text in texts]
        if callable(tokenizer):  # transformers' tokenizers spread a batch over all cores
            batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            rows = batch["input_ids"]
        else:
            rows = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [np.array(row, dtype).tobytes() for row in rows]

    def write(output: IO[bytes]) -> None:
        counts = [0] * len(files)
        for numbers, texts in in_batches(texts_of(files, separator)):
            for number, tokens in zip(numbers, encode(texts), strict=True):
                counts[number] += output.write(tokens) // dtype.itemsize
        write_text(index, json.dumps(list(itertools.accumulate(counts))))

    if not (path.exists() and index.exists()):
        print("tokenising the text, which happens once", flush=True)
        write_atomically(path, write)
    return TokenFile(path, vocabulary, json.loads(index.read_text()), [str(file) for file in files], dtype)


def cache_key(files: list[Path], tokenizer: Any, separator: str) -> str:
    if tokenizer is None:
        rules = None
    elif hasattr(tokenizer, "backend_tokenizer"):  # its description has the normaliser and the merges too
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = sorted(tokenizer.get_vocab().items())
    shapes = [(file.suffix, file.stat().st_size) for file in files]
    key = hashlib.sha256(repr((shapes, rules, separator)).encode())
    for file in files:
        with file.open("rb") as source:
            while block := source.read(1 << 20):
                key.update(block)
    return key.hexdigest()[:24]


def texts_of(files: list[Path], separator: str) -> Iterator[tuple[int, str]]:
    """All that is to be tokenized, in pieces, each with its file's number."""
    is_first = True
    for number, file in enumerate(files):
        for document in documents(file):
            if not is_first:
                yield number, separator
            is_first = False
            for piece in document:
                yield number, piece


def in_batches(pieces: Iterable[tuple[int, str]]) -> Iterator[tuple[list[int], list[str]]]:
    numbers = []
    texts = []
    length = 0
    for number, text in pieces:
        numbers.append(number)
        texts.append(text)
        length += len(text)
        if length >= BATCH:
            yield numbers, texts
            numbers, texts, length = [], [], 0
    if texts:
        yield numbers, texts


def documents(path: Path) -> Iterator[Iterable[str]]:
    """The documents in a file. Each is given in pieces."""
    if path.suffix.lower() not in RECORDS:
        yield pieces(path)
        return
    for text in records(path):
        if text:
            yield [text]


def pieces(path: Path) -> Iterator[str]:
    """The text in chunks that end between words, so that no token is split."""
    rest = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.read(PIECE):
                if "\0" in text:
                    raise UnicodeError
                text = rest + text
                whole_words = re.match(r".*\S(?= )", text, re.S)
                end = whole_words.end() if whole_words else len(text)
                yield text[:end]
                rest = text[end:]
    except UnicodeError:
        raise UserError(
            f"--data-dir: {path} is not UTF-8 text: save it as that, or move it away. For files of tokens, "
            "use --dataset tokens"
        ) from None
    yield rest


def records(path: Path) -> Iterator[str]:
    """The `text` of each line of a file of JSON lines, or of each item of a JSON array."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        is_array = file.read(100).lstrip().startswith("[")
        file.seek(0)
        place = "as a JSON array"
        try:
            for number, item in enumerate(json.load(file) if is_array else file, 1):
                place = f"item {number}" if is_array else f"line {number}"
                if is_array or item.strip():
                    record: Any = item if is_array else json.loads(item)
                    text = record["text"]
                    text.encode()  # this fails for what was not UTF-8, and for half of a surrogate pair
                    yield text
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f'{path}, {place}, is not a {{"text": "..."}} in UTF-8 ({error!r:.80}): fix '
                "or remove it. For prompts and answers, or chat messages, see examples/instructions.py"
            ) from None
