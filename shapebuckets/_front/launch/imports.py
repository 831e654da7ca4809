"""Starts the library at the moment when the program imports JAX.

JAX reads `JAX_ENABLE_X64` and most of its other variables as it is imported, and programs set them
in `os.environ` just before. So JAX must not be imported any sooner than the program asks for it.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_US = "shapebuckets"


def when_jax_is_imported(start: Callable[[], None]) -> None:
    """Import the library just after JAX, and then call `start`."""
    finder = _Finder(sys.modules[_US].__spec__, start)
    # Under `python -m` the package skipped its imports, so the next import must run it again.
    for name in [name for name in sys.modules if name.partition(".")[0] == _US]:
        del sys.modules[name]
    sys.meta_path.insert(0, finder)
    if "jax" in sys.modules:  # `sitecustomize` has imported it
        importlib.import_module(_US)


class _Finder:
    def __init__(self, own_spec: ModuleSpec | None, start: Callable[[], None]) -> None:
        # Kept, since the package may be in the working directory, which later leaves `sys.path`.
        self._own_spec = own_spec
        self._start = start

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "jax":
            others = (each for each in sys.meta_path if each is not self)
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
            # If it is the library that imports JAX, this returns at once, and the library goes on.
            return _followed_by(lambda: importlib.import_module(_US), spec)
        return _followed_by(self._finish, self._own_spec) if name == _US else None

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._start()


def _followed_by(action: Callable[[], object], spec: ModuleSpec | None) -> ModuleSpec | None:
    if spec is not None:
        spec = copy.copy(spec)
        spec.loader = _Loader(spec.loader, action)  # type: ignore[assignment]
    return spec


class _Loader:
    """Loads a module as another loader does, and leaves no sign of itself on it."""

    def __init__(self, loader: Any, afterwards: Callable[[], object]) -> None:
        self._loader = loader
        self._afterwards = afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._afterwards()
