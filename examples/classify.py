"""Fine-tune a pretrained text classifier on a CSV or JSON-lines file. It needs transformers and datasets.

export MODEL=distilbert/distilbert-base-uncased RECORDS=reviews.csv
torchrun --nproc_per_node=2 train_oss.py --model hf:$MODEL --optimizer adamw --lr 5e-5 --batch-size 16 \\
    --dataset examples/classify.py:data --collate examples/classify.py:collate

The file's columns are called text and label, unless TEXT and LABEL name others.
"""

import csv
import os
import zlib

import datasets
import pandas as pd
import transformers

from fourways.errors import UserError

FILE = os.environ.get("RECORDS", "reviews.csv")
COLUMNS = [os.environ.get("TEXT", "text").casefold(), os.environ.get("LABEL", "label").casefold()]
TOKENIZER = transformers.AutoTokenizer.from_pretrained(os.environ["MODEL"])
LONGEST = 512  # tokens; the rest of a text is dropped


def read() -> pd.DataFrame:
    try:
        if FILE.lower().endswith((".jsonl", ".ndjson")):
            table = pd.read_json(FILE, lines=True, dtype=False, encoding="utf-8-sig")
        else:
            table = pd.read_csv(
                FILE, sep=None, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig"
            )
        table = table.rename(columns=lambda name: name.strip().casefold())[COLUMNS]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        raise UserError(
            f"cannot read {FILE} ({error}): save it as CSV UTF-8, with the columns {COLUMNS}"
        ) from None
    table = table.fillna("").map(lambda cell: str(cell).strip())
    is_empty = table == ""
    if len(gaps := table.index[is_empty.any(axis=1) & ~is_empty.all(axis=1)]):
        raise UserError(f"{FILE}, record {gaps[0] + 1}, lacks its text or its label: fix or remove it")
    table = table[~is_empty.all(axis=1)].set_axis(["text", "labels"], axis="columns")
    names = table["labels"].drop_duplicates().astype(str)
    if len(names) < 2 or not names.str.normalize("NFKC").str.casefold().str.rstrip(".").is_unique:
        raise UserError(
            f"{FILE} needs two or more labels, each spelt in one way, and has {sorted(names)[:20]}"
        )
    return table


def data() -> tuple[datasets.Dataset, datasets.Dataset]:
    datasets.disable_progress_bars()
    records = datasets.Dataset.from_pandas(read(), preserve_index=False).class_encode_column("labels")
    records = records.map(
        lambda rows: TOKENIZER(rows["text"], truncation=True, max_length=LONGEST),
        batched=True,
        remove_columns="text",
    )
    # A tenth is held out. A record's own tokens decide, so its copies go with it.
    is_held_out = [zlib.crc32(str(tokens).encode()) % 10 == 0 for tokens in records["input_ids"]]
    training = records.filter(lambda _, number: not is_held_out[number], with_indices=True)
    return training, records.filter(lambda _, number: is_held_out[number], with_indices=True)


def collate(samples: list[dict]) -> dict:
    return dict(TOKENIZER.pad(samples, return_tensors="pt"))
