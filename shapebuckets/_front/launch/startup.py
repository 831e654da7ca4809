"""Turns the mode on in this process, and in those that `multiprocessing` starts from it.

A forked child has a copy of all this. Any other child first unpickles its parent's "preparation
data", to which we add an object that turns the mode on as it is unpickled.
"""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .imports import after_import, when_jax_is_imported

CACHE_VARIABLE = "SHAPEBUCKETS_CACHE_DIR"

# The child's `sys.path` is not yet its parent's. The package stays bare, since it is never run.
_IN_A_CHILD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("shapebuckets", origin)
sys.modules.setdefault("shapebuckets", importlib.util.module_from_spec(spec))
from shapebuckets._front.launch.startup import Settings, start
start(Settings(*settings))
"""


class Settings(NamedTuple):
    cache_dir: Path | None = None
    no_cache: bool = False
    watch: bool = False
    check: bool = False
    buckets: tuple[int, ...] | None = None


@functools.cache  # `pdb` may run the program again, and the mode keeps its buckets
def start(settings: Settings) -> None:
    when_jax_is_imported(functools.partial(_install, settings))
    after_import("multiprocessing.spawn", functools.partial(_pass_on, settings))


def cache_directory(text: str) -> Path:
    return Path(text).expanduser().absolute()  # now, since the program may change directory


def _install(settings: Settings) -> None:
    """This runs inside the program's `import jax`, and must start no backend."""
    from ..._engine.compiling.disk import enable_default_cache, enable_disk_cache
    from ..mode.install import install

    if settings.cache_dir:
        enable_disk_cache(settings.cache_dir)
    elif not (settings.no_cache or settings.watch):
        enable_default_cache()
    if not settings.watch:
        install(settings.buckets, check=settings.check)


def _pass_on(settings: Settings) -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.get_preparation_data

    @functools.wraps(prepare)
    def get_preparation_data(name: str) -> dict[str, object]:
        return {**prepare(name), "shapebuckets": _Starter(settings)}

    spawn.get_preparation_data = get_preparation_data


class _Starter(NamedTuple):
    settings: Settings

    def __reduce__(self) -> tuple[Any, ...]:
        origin = str(Path(__file__).parents[2] / "__init__.py")
        return exec, (_IN_A_CHILD, {"origin": origin, "settings": tuple(self.settings)})
