"""A regression on a CSV file. Its first line names the columns, and the last column is predicted.

python -m examples.table      writes a made-up table.csv, if you have no table of your own
torchrun --nproc_per_node=2 train_oss.py --dataset examples/table.py:data --model examples/table.py:model \\
    --loss mse --optimizer adamw --lr 0.01 --batch-size 32 --epochs 10

Set TABLE to read another file, and TARGET to predict another column. Every cell must be a number.
The model takes the other columns as they are. It predicts the target in standard deviations from its mean,
so a loss of 1 is no better than guessing the mean. `predict` gives the target in its own units.
"""

import csv
import hashlib
import math
import os

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fourways.errors import UserError

FILE = os.path.expanduser(os.environ.get("TABLE", "table.csv"))


def read() -> tuple[Tensor, Tensor]:
    """The rows for training and for validation, with the target last."""
    try:
        with open(FILE, encoding="utf-8-sig", newline="") as file:
            names, *lines = list(csv.reader(file)) or [[]]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"cannot read {FILE} ({error}): set TABLE to a CSV file in UTF-8") from None
    names = [name.strip() for name in names]
    if len(names) < 2 or not all(names):
        raise UserError(f"{FILE} must begin with a name for each of two or more columns, with commas between")
    target = os.environ.get("TARGET", names[-1])
    if target not in names:
        raise UserError(f"TARGET is {target!r}, but the columns of {FILE} are {names}")

    training, validation = [], []
    for number, cells in enumerate(lines, 2):
        if not "".join(cells).strip():
            continue
        try:
            row = [float(cell) for cell in cells]
            if len(row) != len(names) or not all(map(math.isfinite, row)):
                raise ValueError(f"it has {row}")
        except ValueError as error:
            raise UserError(f"{FILE}, line {number}, needs {len(names)} numbers ({error}): fix it") from None
        row.append(row.pop(names.index(target)))
        # A tenth is held out. A row's own inputs decide, so more rows never move it to the other side.
        held_out = hashlib.sha256(str(row[:-1]).encode()).digest()[0] < 26
        (validation if held_out else training).append(row)
    if len(training) < 2 or not validation:
        raise UserError(f"{FILE} has too few different rows to hold a tenth of them out: add more")
    return torch.tensor(training), torch.tensor(validation)


class Standardize(nn.Module):
    """It keeps each column's mean and deviation, the target's too, so that they are saved in model.pt."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        deviation = rows.std(0)
        self.register_buffer("mean", rows.mean(0))
        self.register_buffer("deviation", deviation.where(deviation > 0, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean[:-1]) / self.deviation[:-1]


def data() -> tuple[TensorDataset, ...]:
    training, validation = read()
    scale = Standardize(training)
    return tuple(
        TensorDataset(rows[:, :-1], (rows[:, -1:] - scale.mean[-1]) / scale.deviation[-1])
        for rows in (training, validation)
    )


def model() -> nn.Sequential:
    training, _ = read()
    hidden = [nn.Linear(training.shape[1] - 1, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()]
    return nn.Sequential(Standardize(training), *hidden, nn.Linear(128, 1))


@torch.no_grad()
def predict(weights: str, inputs: list[list[float]]) -> list[float]:
    """The targets for these rows, from a run's model.pt or best.pt."""
    trained = model()
    trained.load_state_dict(torch.load(weights, weights_only=True))
    scale = trained[0]
    return (trained(torch.tensor(inputs))[:, 0] * scale.deviation[-1] + scale.mean[-1]).tolist()


def write_made_up_table() -> None:
    torch.manual_seed(0)
    area, age, distance, noise = torch.rand(4, 2000) * torch.tensor([[200], [80], [30], [10]])
    price = (50 + area * 3) * (1 - distance / 60) - age + noise
    with open(FILE, "x", newline="") as file:  # "x" never replaces a file
        rows = torch.stack([area, age, distance, price], 1).tolist()
        csv.writer(file).writerows([["area", "age", "distance", "price"], *rows])


if __name__ == "__main__":
    write_made_up_table()
