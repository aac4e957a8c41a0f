"""Where the names of earlier releases are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Modules that were directly in this folder.
MODULES = {
    "amoebanet": "models.amoebanet",
    "datasets": "data.standard",
    "estimate": "compare.estimate",
    "failures": "job.failures",
    "folder": "data.folder",
    "gpt": "models.gpt",
    "masters": "job.masters",
    "memory": "job.memory",
    "report": "compare.report",
    "sizing": "plan.footprints",
    "text": "data.text",
}
# What common.py had, by the module that has it now.
NAMES = {
    "files": "writing write_atomically lock_folder",
    "flags": "PER_MACHINE_FLAGS",
    "neighbours": "load_function",
    "world": "World to_host",
    "data.collate": "Keywords call",
    "data.loader": "Loader load_data follow_rank one_ahead",
    "models.denominator": "entry own_loss",
    "models.task": "Task",
    "checkpoints.history": "merit",
    "checkpoints.run": "Origin",
    "job.launch": "accelerator Cards visible_cards everyones_cards choose_device join_group",
    "job.meter": "Clock Meter Reading Tally WATCHED_STEPS",
    "job.retired": "extras score",
}


def find(name: str) -> Any:
    """For common.py, which forwards the names that it lacks."""
    for module, names in NAMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f".{module}", __package__), name)
    raise AttributeError(f"common.py has no {name}")


class Forwarder:
    """An import hook that makes an old module's name mean the new module."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")  # type: ignore[assignment]
        return ModuleSpec(name, self) if package == __package__ and module in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MODULES[module.__name__.rpartition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f".{new}", __package__)


sys.meta_path.append(Forwarder())  # type: ignore[arg-type]
