"""examples/table.py on tables as people save them."""

import random
import runpy

import pandas as pd
import pytest
import torch
from jobs import ROOT


def made_up():
    draw = random.Random(0)
    rows = [(1.7e9 + number, round(draw.random(), 3), draw.choice(["oak", "elm"])) for number in range(200)]
    table = pd.DataFrame(rows, columns=["time", "size", "wood"])
    table["price"] = (table["size"] + (table["wood"] == "oak")).round(3)
    table.loc[5, "size"] = None
    return table


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return runpy.run_path(str(ROOT / "examples" / "table.py"))

    return load


@pytest.mark.parametrize("form", [
    {"sep": ";"}, {"sep": "\t"}, {"index": True}, {"sep": ";", "decimal": ","},
    {"encoding": "utf-8-sig", "lineterminator": "\r\n", "quoting": 1},
])  # fmt: skip
def test_other_forms_give_the_clean_tables_samples(example, form):
    made_up().to_csv("table.csv", index=False)
    clean = [part.tensors for part in example()["data"]()]
    assert len(torch.cat([inputs[:, 0] for inputs, _ in clean]).unique()) == 200
    made_up().to_csv("table.csv", **{"index": False} | form)
    found = [part.tensors for part in example(DECIMAL=form.get("decimal", "."))["data"]()]
    torch.testing.assert_close(found, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("form", "why"), [
    ({"header": False}, "must begin with a name"), ({"sep": ";", "decimal": ","}, "line 2: .*DECIMAL=,"),
    ({"encoding": "utf-16"}, "UTF-8"),
])  # fmt: skip
def test_a_form_with_two_readings_is_refused(example, form, why):
    made_up().to_csv("table.csv", index=False, **form)
    with pytest.raises(ValueError, match=why):
        example()["data"]()


def test_the_weights_alone_predict_from_words_and_empty_cells(example, tmp_path):
    made_up().to_csv("table.csv", index=False)
    names = example()
    torch.manual_seed(0)
    model = names["model"]()
    inputs, targets = names["data"]()[0].tensors
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
    (tmp_path / "table.csv").unlink()
    rows = [[1.7e9 + 50, 0.25, "oak"], [1.7e9 + 50, 0.25, "elm"], [1.7e9 + 50, None, "elm"]]
    assert names["predict"]("model.pt", rows) == pytest.approx([1.25, 0.25, 0.5], abs=0.08)
