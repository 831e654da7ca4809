"""Finds the models that the command line names."""

import dataclasses
from pathlib import Path
from types import ModuleType

from ...errors import UserError
from ...model import Model
from ..settings import MAX_CONTEXT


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
        from .sources import Sources  # only now, since the parent process must not import JAX

        targets = [*map(_split, self.targets)]
        sources = Sources(self.directory, (source for source, _ in targets))
        models = [_find(name, sources.load(source), source) for source, name in targets]
        if not models or self.generate or self.checkpoints:
            from ...models import served  # only now, since it needs the [service] extra

            fast, context = self.fast_matmul, self.max_context
            for each in self.checkpoints:
                models += [served.from_checkpoint(each, self.directory, context, fast_matmul=fast)]
            models = models or [served.embedder(self.buckets, fast_matmul=fast)]
            models += [served.generator(context, fast_matmul=fast)] if self.generate else []
        return models


def _split(target: str) -> tuple[str, str]:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise UserError(f"{target!r} names no model; write FILE.py:NAME or MODULE:NAME")
    return source, name


def _find(name: str, module: ModuleType, source: str) -> Model:
    model = vars(module).get(name)
    if not isinstance(model, Model):
        known = [key for key, value in vars(module).items() if isinstance(value, Model)]
        raise UserError(f"{source} has no Model called {name!r}; it has {known}")
    return model
