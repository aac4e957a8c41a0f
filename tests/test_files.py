"""A file is the old one or the whole new one, whatever happens while it is written."""

import errno
import stat

import pytest
import torch

from fourways import files


def test_a_full_disk_leaves_the_old_file(tmp_path):
    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            self.file.write(data[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model.pt").write_text("old")
    with pytest.raises(OSError, match="cannot write .*model.pt .*No space left"):
        files.write_atomically(path, lambda file: torch.save(torch.ones(9), Full(file)))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_written_file_is_an_ordinary_one(tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    usual_mode = stat.S_IMODE(path.stat().st_mode)
    files.write_atomically(path, lambda file: file.write(b"new"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == usual_mode
