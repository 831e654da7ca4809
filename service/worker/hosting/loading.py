"""Finds the models that the command line names."""

import contextlib
import dataclasses
import importlib
import importlib.util
import linecache
import sys
import sysconfig
from pathlib import Path

from ...errors import UserError
from ...model import Model
from ..settings import MAX_CONTEXT
from .failures import one_line

_own_modules: set[str] = set()
"""The user's modules that loading has imported, which a reload runs again."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which models to serve, in a form that can be sent to another process."""

    targets: tuple[str, ...] = ()
    """Each is `file.py:name` or `package.module:name`. With no model at all, MiniLM."""
    generate: bool = False
    buckets: str | None = None
    """The built-in embedder's ladder."""
    checkpoints: tuple[str, ...] = ()
    """Each is a repository or a folder."""
    max_context: int = MAX_CONTEXT
    fast_matmul: bool = False
    directory: Path = dataclasses.field(default_factory=Path.cwd)

    def load(self) -> list[Model]:
        if (self.targets or self.checkpoints) and self.buckets:
            raise UserError("--buckets is for the built-in embedder; give yours to sb.bucketed")
        modules: dict[str, dict[str, object]] = {}
        models = [self._find(target, modules) for target in self.targets]
        if not models or self.generate or self.checkpoints:
            from ...models import served  # only now, since it needs the [service] extra

            for source in self.checkpoints:
                models.append(served.from_checkpoint(source, self.directory, self.max_context))
            models = models or [served.embedder(self.buckets)]
            models += [served.generator(self.max_context)] if self.generate else []
        return models

    def load_again(self) -> list[Model]:
        """As after a restart, except that installed libraries stay as they were imported."""
        while _own_modules:
            _forget(_own_modules.pop())
        importlib.invalidate_caches()
        linecache.checkcache()
        return self.load()

    def _find(self, target: str, modules: dict[str, dict[str, object]]) -> Model:
        source, _, name = target.rpartition(":")
        if not (source and name):
            raise UserError(f"{target!r} names no model; write FILE.py:NAME or MODULE:NAME")
        if source not in modules:
            modules[source] = self._import(source)
        model = modules[source].get(name)
        if not isinstance(model, Model):
            known = [key for key, value in modules[source].items() if isinstance(value, Model)]
            raise UserError(f"{source} has no Model called {name!r}; it has {known}")
        return model

    def _import(self, source: str) -> dict[str, object]:
        file = self.directory / source if source.endswith(".py") else None
        if file and not file.is_file():
            raise UserError(f"there is no file {file}")
        folder, before = file.parent if file else self.directory, {*sys.modules}
        sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
        try:
            if file is None:
                return vars(importlib.import_module(source))
            spec = importlib.util.spec_from_file_location(file.stem, file)
            assert spec is not None
            assert spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(file.stem, module)  # dataclasses look their module up
            spec.loader.exec_module(module)
            return vars(module)
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # a module may raise anything
            raise UserError(f"cannot import {source}: {one_line(error)}") from error
        finally:
            imported = {*sys.modules} - before
            _own_modules.update(name for name in imported if name == source or _is_in(folder, name))


def _is_in(folder: Path, module: str) -> bool:
    """Whether it is the user's own source. A virtual environment may be in that folder too."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_library = (
        module.partition(".")[0] in ("shapebuckets", "shapebuckets_service")
        or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.is_relative_to(sysconfig.get_path("stdlib"))
    )
    return file.suffix == ".py" and file.is_relative_to(folder) and not is_library


def _forget(name: str) -> None:
    module = sys.modules.pop(name, None)
    package, _, last = name.rpartition(".")
    if package in sys.modules:  # `from package import module` would find it there
        vars(sys.modules[package]).pop(last, None)
    # Python would trust its bytecode after an edit of the same length within the same second.
    if file := getattr(module, "__file__", None):
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(file)).unlink()
