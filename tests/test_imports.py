"""Imports run one way: from a script's `main` to common.py, and from there down through fourways/."""

import ast
import subprocess
import sys

import pytest
from jobs import ROOT

ORDER = ["data", "cut", "models", "job", "checkpoints", "plan", "compare"]
PACKAGE = ROOT / "fourways"


def imported(path):
    """The dotted names that a file imports, anywhere in it, as lists."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield ".".join(filter(None, [getattr(node, "module", ""), alias.name])).split(".")


def folders_imported(path):
    return {name[1] for name in imported(path) if name[0] == "fourways" and name[1] in ORDER}


def test_the_order_names_every_folder():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)
    assert folders_imported(ROOT / "common.py") == {"data", "cut", "models", "job", "checkpoints"}


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    for path in (PACKAGE / folder).glob("*.py"):
        assert folders_imported(path) <= set(ORDER[: ORDER.index(folder) + 1]), path


def test_the_shared_files_import_no_folder():
    for path in PACKAGE.glob("*.py"):
        assert folders_imported(path) == ({"compare"} if path.name == "__main__.py" else set()), path


def test_no_file_of_the_package_or_script_imports_a_script_or_a_star():
    for path in *PACKAGE.rglob("*.py"), *ROOT.glob("*.py"):
        for name in imported(path):
            assert not any(part == "*" or part.startswith("train_") for part in name), path
            assert "common" not in name or path.name.startswith("train_"), path


def test_the_package_never_imports_common_even_through_a_script(tmp_path):
    program = (
        "import importlib, pkgutil, sys, fourways.compare\n"
        "sys.modules['common'] = None\n"
        "for module in pkgutil.walk_packages(fourways.__path__, 'fourways.'):\n"
        "    importlib.import_module(module.name)\n"
        "fourways.compare.main(['--plan', '--out', sys.argv[1]])\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True, capture_output=True)
    assert (tmp_path / "plan.json").exists()


def test_only_one_module_knows_of_earlier_releases():
    marks = ("old_split", "no_momentum_masking", "10e2e0e", "23a7db0", "release")
    for path in *PACKAGE.rglob("*.py"), ROOT / "common.py":
        if path.name not in ("upgrade.py", "__init__.py"):
            assert not [mark for mark in marks if mark in path.read_text()], path
