"""A file is the old one or the whole new one, whatever happens while it is written."""

import errno
import os
import signal
import stat
import sys
from unittest import mock

import pytest
import torch
from jobs import ROOT, run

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


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from fourways import files

def write(file):
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)

files.write_atomically(pathlib.Path(sys.argv[1]), write)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_a_kill_while_writing_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    code, output = run([sys.executable, "-c", KILLED_WHILE_WRITING, path], cwd=ROOT)
    assert code == -signal.SIGKILL, output
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_written_file_is_an_ordinary_one(tmp_path, has_nameless_files):
    def open_on_nfs(path, flags, *more, original=os.open):
        if os.path.isdir(path) and flags & os.O_WRONLY and not has_nameless_files:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return original(path, flags, *more)

    (path := tmp_path / "model.pt").write_text("old")
    usual_mode = stat.S_IMODE(path.stat().st_mode)
    with mock.patch.object(os, "open", open_on_nfs):
        files.write_atomically(path, lambda file: file.write(b"new"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == usual_mode
