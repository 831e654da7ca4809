"""Starts the library at the moment when the program imports JAX.

JAX reads `JAX_ENABLE_X64` and most of its other variables as it is imported, and programs set them
in `os.environ` just before. So JAX must not be imported any sooner than the program asks for it.
Until then the package is *bare*: its `__init__` has imported nothing but this folder.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

_US = "shapebuckets"
# The functions of `runpy` and `importlib.util` that import a package to look inside it, each with
# the parameter that names the module to find.
_LOOKUPS = {"_get_module_details": "mod_name", "find_spec": "name"}

_is_loaded = False
_waiting: list[Callable[[], object]] = []


def is_finding_main() -> bool:
    """Whether the package is being imported only so that its `__main__` can be found and run.

    `sys.argv` cannot tell, since `cProfile`, `pdb` and `coverage` each have their own arguments.
    """
    importer: FrameType | None = sys._getframe(1).f_back  # the caller is the package's `__init__`
    while importer and importer.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        importer = importer.f_back
    if importer is None or (parameter := _LOOKUPS.get(importer.f_code.co_name)) is None:
        return False
    return importer.f_locals.get(parameter) == f"{_US}.__main__"


def note_loaded() -> None:
    """The package's `__init__` calls this once it has imported the library."""
    global _is_loaded
    _is_loaded = True
    for finder in [each for each in sys.meta_path if isinstance(each, _OwnFinder)]:
        sys.meta_path.remove(finder)
    while _waiting:
        _waiting.pop(0)()


def when_jax_is_imported(action: Callable[[], object]) -> None:
    """Import the library just after JAX, and then call `action`."""
    if _is_loaded:
        action()
        return
    _waiting.append(action)
    if bare := sys.modules.get(_US):
        sys.meta_path.insert(0, _OwnFinder(bare.__spec__))
        # The next import must run the package's `__init__` again. This folder keeps its state.
        for name in _US, f"{_US}._front":
            sys.modules.pop(name, None)
    # If it is the library that imports JAX, this import returns at once, and the library goes on.
    after_import("jax", lambda: importlib.import_module(_US))


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once the program has imported a module, which it may have done already."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Hook(name, action))


class _OwnFinder:
    """Finds the package again. It may be in the working directory, which leaves `sys.path`."""

    def __init__(self, spec: ModuleSpec | None) -> None:
        self._spec = spec

    def find_spec(self, name: str, *_path_and_target: object) -> ModuleSpec | None:
        return self._spec if name == _US else None


class _Hook:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            spec = copy.copy(spec)
            spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._action()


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
