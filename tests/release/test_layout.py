"""Imports run one way: from a folder of support/ to those above it, and from there to common.py."""

import ast

import pytest
from jobs import ROOT

ORDER = ["data", "cut", "models", "checkpoints", "job", "plan", "compare"]
SUPPORT = ROOT / "support"


def folders_imported(path):
    """The folders of support/ that a file imports, anywhere in it."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if getattr(node, "level", 0) else ()
            for alias in node.names:
                name = ".".join(filter(None, [*start, getattr(node, "module", ""), alias.name])).split(".")
                yield from name[1:2] if name[0] == "support" and name[1:2] and name[1] in ORDER else []


def test_the_order_names_every_folder():
    assert {path.parent.name for path in SUPPORT.glob("*/__init__.py")} == set(ORDER)
    assert {"data", "cut", "checkpoints"} <= set(folders_imported(SUPPORT / "job" / "full.py"))


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    for path in (SUPPORT / folder).glob("*.py"):
        assert set(folders_imported(path)) <= set(ORDER[: ORDER.index(folder) + 1]), path


def test_the_shared_files_and_the_top_files_import_no_folder():
    for path in *SUPPORT.glob("*.py"), *ROOT.glob("*.py"):
        assert not set(folders_imported(path)), path
