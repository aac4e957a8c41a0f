"""Starting a script as the README does, in fresh interpreters."""

import os
import re

from jobs import SLOW, Torchrun, run, torchrun_command


def test_two_jobs_at_once_without_warnings(tmp_path):
    command = torchrun_command(2, "oss", "--max-steps", 5, launcher=[])
    other = Torchrun(tmp_path, 2, "oss", *SLOW, "--epochs", 20)
    code, output = run(command, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert code == 0 == other.wait()[0] and not re.search("warn|error|^\\[?[WE]\\d", output, re.I | re.M), (
        output
    )
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 2
