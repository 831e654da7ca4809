"""Imports the users' own Python, from the folders of the models on the command line."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from ...errors import UserError
from .failures import one_line


class Sources(importlib.abc.MetaPathFinder):
    """Keeps one release's modules from running in another.

    Python has one module of each name, so a name that two folders have is refused. And the files
    beside a module are read along with it, since a function may import one for the first time
    after the next release has overwritten it.
    """

    def __init__(self, directory: Path, sources: Iterable[str]) -> None:
        """Each source is a file, relative to `directory`, or a module's name."""
        # Resolved, since the next release may arrive as a change of a symbolic link.
        self._folder_of = {
            source: ((directory / source).parent if _is_file(source) else directory).resolve()
            for source in sources
        }
        self._folders = sorted({*self._folder_of.values()}, reverse=True)  # the innermost first
        self._read: set[Path] = set()
        self._texts: dict[Path, bytes] = {}
        self._modules: dict[Path, ModuleType] = {}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def load(self, source: str) -> ModuleType:
        folder = self._folder_of[source]
        file = folder / Path(source).name
        if _is_file(source) and not file.is_file():
            raise UserError(f"there is no file {file}")
        sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
        try:
            if not _is_file(source):
                return importlib.import_module(source)
            if file not in self._modules:
                self._modules[file] = self._run(file)
            return self._modules[file]
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # a module may raise anything
            raise UserError(f"cannot import {source}: {one_line(error)}") from error

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and self._is_own(name, file := Path(spec.origin)):
            if twin := self._twin(name, file):
                # Not an ImportError, which code that has a default for the module would swallow.
                raise UserError(
                    f"two models' folders have a module {name!r}: {file} and {twin}. One process "
                    "can import only one, so rename it, or name the models as FOLDER.MODULE:NAME "
                    "and use relative imports"
                )
            spec.loader = self._loader(name, file)
        return spec

    def _run(self, file: Path) -> ModuleType:
        name = file.stem
        if self._twin(name, file):  # `import model` must then be refused, and not get the first
            name += f"_{len(self._modules) + 1}"
        spec = importlib.util.spec_from_file_location(name, file, loader=self._loader(name, file))
        assert spec is not None
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(name, module)  # as an import does; dataclasses look their module up
        spec.loader.exec_module(module)
        return module

    def _is_own(self, name: str, file: Path) -> bool:
        """A virtual environment, or Python itself, may be in a model's folder too."""
        is_library = (
            name.partition(".")[0] in ("shapebuckets", "shapebuckets_service")
            or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
            or file.is_relative_to(sysconfig.get_path("stdlib"))
        )
        is_inside = any(map(file.is_relative_to, self._folders))
        return file.suffix == ".py" and is_inside and not is_library

    def _twin(self, name: str, file: Path) -> Path | None:
        """The file that this name would mean in another model's folder."""
        folder = next(filter(file.is_relative_to, self._folders))
        place = file.relative_to(folder)
        place = place.parent if file.stem == "__init__" else place.with_suffix("")
        if name.count(".") >= len(place.parts):  # the name includes its folder's, so it is unique
            return None
        others = (other / place for other in self._folders if other != folder)
        twins = (each for at in others for each in (Path(f"{at}.py"), at / "__init__.py"))
        return next(filter(Path.is_file, twins), None)

    def _loader(self, name: str, file: Path) -> SourceFileLoader:
        self._read_ahead(file.parent)
        return _Loader(name, file, self._texts)

    def _read_ahead(self, folder: Path) -> None:
        if folder.resolve() not in self._read:
            self._read.add(folder.resolve())
            for file in folder.glob("*.py"):
                with contextlib.suppress(OSError):  # it is an error only if it is imported
                    self._texts[file] = file.read_bytes()
            for package in folder.glob("*/__init__.py"):
                self._read_ahead(package.parent)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, texts: dict[Path, bytes]) -> None:
        super().__init__(name, str(file))
        self._texts = texts

    def get_data(self, path: str) -> bytes:
        return self._texts[Path(path)] if Path(path) in self._texts else super().get_data(path)

    def path_stats(self, path: str) -> NoReturn:
        """Turns bytecode off. Python trusts it after an edit that keeps the length and the time."""
        raise OSError


def _is_file(source: str) -> bool:
    return source.endswith(".py")
