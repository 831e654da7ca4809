"""The models of one release, by name and version."""

import re
from collections.abc import Callable, Sequence

from packaging.version import InvalidVersion, Version

from ..errors import UserError
from ..model import Model
from .scheduling.runner import Runner


class Catalog:
    """It never changes, so that any thread may read it."""

    def __init__(self, models: Sequence[Model], runner_for: Callable[[Model], Runner]) -> None:
        _require_distinct(models)
        self.runners = [*map(runner_for, models)]
        self.versions: dict[str, list[Runner]] = {model.name: [] for model in models}
        """Each name's runners, with the highest version last."""
        for runner in sorted(self.runners, key=lambda each: _rank(each.model.version)):
            self.versions[runner.model.name].append(runner)

    @property
    def highest(self) -> list[Runner]:
        return [versions[-1] for versions in self.versions.values()]


def _rank(version: str) -> tuple[object, ...]:
    """As pip orders versions, so 1.10 is above 1.9 and above 1.10-rc1.

    Those that pip would not accept are below the rest. In them too, numbers count as numbers.
    """
    natural = [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", version))]
    try:
        return True, Version(version), natural
    except InvalidVersion:
        return False, natural


def _require_distinct(models: Sequence[Model]) -> None:
    keys = [(model.name, model.version) for model in models]
    owners = {model.name: model.name for model in models}
    for model in models:
        if (count := keys.count((model.name, model.version))) > 1:
            raise UserError(
                f"{count} models are named {model.name!r}, with version {model.version!r}; "
                "give each a name or a version of its own"
            )
        if model.openai_name and owners.setdefault(model.openai_name, model.name) != model.name:
            raise UserError(f"2 models are named {model.openai_name!r} on /v1; rename one")
