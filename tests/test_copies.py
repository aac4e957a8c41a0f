"""A script must stand alone, so it has its own copy of some helpers. All copies must be equal."""

import ast
from collections import defaultdict

import pytest
from jobs import ROOT

SCRIPTS = sorted(ROOT.glob("train_*.py"))
# These modules of the package share code with a script.
MODULES = ["nested.py", "seeds.py", "cut/layers.py", "models/counts.py", "job/buffers.py", "job/masters.py"]
# Each file has its own meaning for these names.
OWN = {"plain_loop", "make_parser", "main", "Bucket", "make_buckets", "checksum_of", "DRIFTED"}
OWN |= {"ALIGNMENT", "FIRST_BUCKET_BYTES"}


def definitions(path):
    """The text of each top-level function, class and constant, by its name."""
    lines = path.read_text().splitlines()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            yield node.name, lines[first - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), lines[node.lineno - 1 : node.end_lineno]


def copies():
    found = defaultdict(dict)
    for path in [*SCRIPTS, *(ROOT / "fourways" / name for name in MODULES)]:
        for name, text in definitions(path):
            found[name][path.name] = text
    return {name: texts for name, texts in found.items() if len(texts) > 1 and name not in OWN}


@pytest.mark.parametrize("name", copies())
def test_the_copies_of_a_helper_are_equal(name):
    first, *others = copies()[name].values()
    for text in others:
        assert text == first


@pytest.mark.parametrize(("name", "files"), [
    ("fingerprint_row", {"train_ddp.py", "train_oss.py", "train_dgc.py", "train_pipeline.py"}),
    ("fill_buckets", {"train_ddp.py", "train_oss.py"}),
    ("WatchLoss", {"train_pipeline.py", "counts.py"}),
    ("map_nested", {"train_pipeline.py", "nested.py"}),
    ("adopt_edits", {"train_oss.py", "masters.py"}),
    ("copy_buffers", {"train_pipeline.py", "buffers.py"}),
])  # fmt: skip
def test_each_rule_has_one_name_everywhere(name, files):
    assert set(copies()[name]) == files
