"""Fail if the source has outgrown its budget.

The unit is a statement or an expression. Docstrings, annotations, comments and layout count nothing,
so the only way to make room is to remove a mechanism.
"""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUDGET = {
    "train_ddp.py": 1_600,
    "train_oss.py": 3_400,
    "train_dgc.py": 3_600,
    "train_pipeline.py": 6_250,
    "common.py": 1_575,
    "all source": 45_000,
}


class Counter(ast.NodeVisitor):
    total = 0

    def generic_visit(self, node):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            return
        self.total += isinstance(node, ast.stmt | ast.expr)
        node.annotation = node.returns = None
        super().generic_visit(node)

    visit_Constant = generic_visit


def size(path):
    (counter := Counter()).visit(ast.parse(path.read_text()))
    return counter.total


if __name__ == "__main__":
    sizes = {
        str(path.relative_to(ROOT)): size(path)
        for path in [*ROOT.glob("*.py"), *ROOT.glob("fourways/**/*.py")]
    }
    sizes["all source"] = sum(sizes.values())
    for name, most in BUDGET.items():
        print(f"{name:18} {sizes[name]:7,} of {most:7,}", "OVER" * (sizes[name] > most))
    sys.exit(any(sizes[name] > most for name, most in BUDGET.items()))
