"""Attaches the agent once `import torch` is done. The preload library runs this in its middle."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "_poolscope_agent"


class Carried:
    """Imports the agent from the library's copy of its source."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        if package != PACKAGE or (module or "__init__") not in self.sources:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=not module)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2] or "__init__"
        exec(compile(self.sources[name], f"<poolscope>/{name}.py", "exec"), vars(module))


def attach(sources: Mapping[str, str]) -> None:
    # As the last finder, it leaves an installed agent first: `poolscope` shares its state.
    finder: Any = Carried(sources)
    sys.meta_path.append(finder)
    try:
        __import__(PACKAGE).attach()
    except Exception as error:
        print(f"poolscope: steps and phases will not be recorded: {error!r}", file=sys.stderr)
    finally:
        sys.meta_path.remove(finder)


def attach_after_import(sources: Mapping[str, str]) -> None:
    """The import system clears a spec's `_initializing` as the last step of an import."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if type(spec) is not ModuleSpec or not getattr(spec, "_initializing", False):
        return

    class Watched(ModuleSpec):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                super().__setattr__("__class__", ModuleSpec)
                # A failed import has taken the module away again.
                if "torch" in sys.modules:
                    attach(sources)

    spec.__class__ = Watched


if __name__ == "injected":
    attach_after_import(globals()["SOURCES"])
