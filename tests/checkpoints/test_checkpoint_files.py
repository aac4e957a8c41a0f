"""Checkpoints on disk: damaged or unwritable."""

import errno

import pytest
import torch
from jobs import NOISY, assert_same
from ranks import refusal

import common


def test_three_are_kept_and_a_damaged_one_is_passed_over(train, ranks):
    whole = train("oss", 2, "run", *NOISY, "--save-every", 2)
    files = sorted((whole.out / "checkpoints").iterdir())
    assert [file.name for file in files] == [f"step-{step:09d}.pt" for step in (6, 8, 10)]
    files[2].write_bytes(files[2].read_bytes()[:-100])
    weight = torch.load(files[1], weights_only=True)["model"]["3.weight"].numpy().tobytes()
    files[1].write_bytes(files[1].read_bytes().replace(weight[:8], bytes(8)))  # it still loads
    again = train("oss", 2, "run", *NOISY, "--resume")
    assert again.printed.count("is damaged; using the checkpoint of step 6") == 2
    assert_same(again.weights, whole.weights)
    for file in files:
        file.write_bytes(b"?")
    assert (
        "every checkpoint is damaged" in ranks(2)(refusal, "oss", *NOISY, "--resume", "--out", whole.out)[1]
    )


def test_a_full_disk_leaves_the_old_file(tmp_path):
    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            self.file.write(data[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model.pt").write_text("old")
    with pytest.raises(OSError, match="cannot write .*model.pt .*No space left"):
        common.write_atomically(path, lambda file: torch.save(torch.ones(9), Full(file)))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
