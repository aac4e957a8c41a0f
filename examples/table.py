"""A regression on a CSV file, read by pandas. Its first line names the columns, and the last is predicted.

python -m examples.table      writes a made-up table.csv, if you have no table of your own
torchrun --nproc_per_node=2 train_oss.py --dataset examples/table.py:data --model examples/table.py:model \\
    --loss mse --optimizer adamw --lr 0.01 --batch-size 32 --epochs 10

Set TABLE to read another file, TARGET to predict another column, and DECIMAL=, for decimal commas.
A column holds numbers or words, and an empty input counts as its column's mean. The model predicts the
target in standard deviations from its mean, so a loss of 1 is no better than guessing the mean. `predict`
gives the target in its own units.
"""

import csv
import hashlib
import json
import math
import os
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fourways.errors import UserError

FILE = os.path.expanduser(os.environ.get("TABLE", "table.csv"))
DECIMAL = os.environ.get("DECIMAL", ".")
MOST_WORDS = 100  # a column's commonest words get an input each
LIKE_A_NUMBER = r"\W*\d[\d.,' \xa0\u202f]*([eE][-+]?\d+)?\W*"  # such as 1,5 or $1,200 or 12%

Row = list[Any]  # of numbers and words
Words = list[list[str] | None]  # those of each input column, or None for a column of numbers


def read_table() -> pd.DataFrame:
    """Its index is each row's line, less one."""
    try:
        cells = pd.read_csv(
            FILE,
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            encoding="utf-8-sig",
            skip_blank_lines=False,
        )
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(
            f"cannot read {FILE} ({error}): set TABLE to a CSV file in UTF-8, with the names first"
        ) from None
    cells = cells.apply(lambda column: column.str.strip()).replace("", None)
    names = cells.iloc[0]
    names = names[names.notna() & ~names.str.startswith("Unnamed: ", na=False)]  # pandas' index has no name
    if len(names) < 2 or not names.is_unique or names.str.fullmatch(LIKE_A_NUMBER).mean() >= 0.5:
        raise UserError(
            f"{FILE} must begin with a name for each of two or more columns, not with {list(names)}"
        )
    if cells.iloc[1:, 1:].drop(columns=names.index, errors="ignore").notna().any(axis=None):
        raise UserError(f"{FILE} has a column without a name: name it in the first line, or remove it")
    table = cells.loc[1:, names.index].set_axis(names, axis="columns").dropna(how="all")
    return table.apply(numbers_or_words)


def numbers_or_words(column: pd.Series) -> pd.Series:
    filled = column.dropna()
    if filled.str.fullmatch(LIKE_A_NUMBER).mean() < 0.5:
        return column
    numbers = filled.str.translate(str.maketrans(DECIMAL + ".", "." + DECIMAL))
    is_number = pd.to_numeric(numbers, errors="coerce").abs() < math.inf
    if not is_number.all():
        line = is_number.idxmin()
        raise UserError(
            f"{FILE}, line {line + 1}: {column.name} is {filled[line]!r}, which is no plain number. "
            "Fix that, or set DECIMAL=, for decimal commas"
        )
    return numbers.map(float).reindex(column.index).astype(float)


def read() -> tuple[list[Row], list[Row], Words]:
    """The rows for training and for validation, with the target last."""
    table = read_table()
    target = os.environ.get("TARGET", table.columns[-1])
    if target not in table or table[target].dtype != float:
        raise UserError(f"TARGET is {target!r}, but must be a column of numbers among {list(table)}")
    if table[target].isna().any():
        raise UserError(
            f"{FILE}, line {table[target].isna().idxmax() + 1}, has no {target}: fix or remove it"
        )
    table[target] = table.pop(target)

    # A tenth is held out. A row's own inputs decide, so its copies go with it, and more rows never move it.
    rows = table.to_numpy(object).tolist()
    is_held_out = pd.array([hashlib.sha256(str(row[:-1]).encode()).digest()[0] < 26 for row in rows], bool)
    training = table[~is_held_out]
    validation = table[is_held_out]
    if len(training) < 2 or validation.empty:
        raise UserError(f"{FILE} has too few different rows to hold a tenth of them out: add more")
    words = [
        None if column.dtype == float else list(column.value_counts().index[:MOST_WORDS])
        for _, column in training.iloc[:, :-1].items()
    ]
    return training.to_numpy(object).tolist(), validation.to_numpy(object).tolist(), words


def encode(rows: list[Row], words: Words) -> Tensor:
    """The rows' inputs, in float64, which keeps every digit of a number such as a Unix time."""
    encoded = []
    for row in rows:
        numbers = []
        for cell, known in zip(row, words, strict=True):
            if known is None:
                numbers.append(math.nan if cell is None else cell)
            else:
                numbers += [float(cell == word) for word in known]
        encoded.append(numbers)
    return torch.tensor(encoded, dtype=torch.float64)


def as_tensor(rows: list[Row], words: Words) -> Tensor:
    return encode(rows, [*words, None])  # with the target last


class Standardize(nn.Module):
    """It keeps each column's mean, deviation and words, the target's too, so that they are in model.pt."""

    def __init__(self, rows: Tensor, words: Words) -> None:
        super().__init__()
        mean = rows.nanmean(0).nan_to_num()
        deviation = rows.where(~rows.isnan(), mean).std(0)
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation.where(deviation > 0, 1))
        if any(known is not None for known in words):
            self.register_buffer("words", torch.tensor(list(json.dumps(words).encode()), dtype=torch.uint8))

    def forward(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean[:-1]) / self.deviation[:-1]).nan_to_num().float()


def data() -> tuple[TensorDataset, ...]:
    *parts, words = read()
    training, validation = (as_tensor(rows, words) for rows in parts)
    scale = Standardize(training, words)
    return tuple(
        TensorDataset(rows[:, :-1], ((rows[:, -1:] - scale.mean[-1]) / scale.deviation[-1]).float())
        for rows in (training, validation)
    )


def network(scale: Standardize) -> nn.Sequential:
    hidden = [nn.Linear(len(scale.mean) - 1, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()]
    return nn.Sequential(scale, *hidden, nn.Linear(128, 1))


def model() -> nn.Sequential:
    training, _, words = read()
    return network(Standardize(as_tensor(training, words), words))


@torch.no_grad()
def predict(weights: str, inputs: list[Row]) -> list[float]:
    """The targets for these rows, from a run's model.pt or best.pt alone. None is an empty cell."""
    state = torch.load(weights, weights_only=True)
    columns = len(state["0.mean"])
    words = json.loads(bytes(state["0.words"].tolist())) if "0.words" in state else [None] * (columns - 1)
    trained = network(Standardize(torch.zeros(2, columns, dtype=torch.float64), words))
    trained.load_state_dict(state)
    scale = trained[0]
    return (trained(encode(inputs, words))[:, 0].double() * scale.deviation[-1] + scale.mean[-1]).tolist()


def write_made_up_table() -> None:
    torch.manual_seed(0)
    area, age, distance, noise = torch.rand(4, 2000) * torch.tensor([[200], [80], [30], [10]])
    price = (50 + area * 3) * (1 - distance / 60) - age + noise
    with open(FILE, "x", newline="") as file:  # "x" never replaces a file
        rows = torch.stack([area, age, distance, price], 1).tolist()
        csv.writer(file).writerows([["area", "age", "distance", "price"], *rows])


if __name__ == "__main__":
    write_made_up_table()
