"""Which samples --dataset-size takes."""

import torch
from jobs import ODD, TABLE


def test_dataset_size_takes_a_sample_of_sorted_data(train):
    flags = [*TABLE, "--dataset", f"{ODD}:sorted_by_class", "--dataset-size", 88]
    assert train("ddp", 2, "run", *flags).result["train_top1"] < 40  # the first class alone would give 100


def test_a_run_that_began_with_the_first_samples_keeps_them(train):
    flags = [*TABLE, "--dataset", f"{ODD}:sorted_by_class", "--dataset-size", 88, "--epochs", 4]
    (path,) = (train("ddp", 1, "run", *flags, "--max-steps", 1).out / "checkpoints").iterdir()
    saved = torch.load(path, weights_only=True)
    del saved["split"]  # as up to 10e2e0e
    torch.save(saved, path)
    assert train("ddp", 1, "run", *flags, "--resume").result["train_top1"] == 100
