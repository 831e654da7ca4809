"""Has the mode take its symbolic way from a function's first call. `-p first_sight` loads it.

Other people's tests seldom call one function at three sizes, so they would never meet that way.
Here each first call follows a made-up one, in which every length over 1 was different.
"""

import contextlib
from collections import Counter

import pytest

import shapebuckets as sb
from shapebuckets._engine.routing.family import Family
from shapebuckets._engine.routing.shortcut import Shortcut
from shapebuckets._engine.traced import Programs

served = Counter()
"""The calls that the mode has served, by method."""


@contextlib.contextmanager
def installed():
    observe, members, serve = Shortcut.observe, Family.members, Programs.serve

    def observe_at_once(self, numbers, trace):
        if not self._rows:
            self._rows, self._first_to_watch = [tuple(n * n + 7 * (n > 1) for n in numbers)], 1
        return observe(self, numbers, trace)

    def symbols_first(self, call):
        member = call.learn and call.learn(self, call.options, False)
        return [member] if member else members(self, call)

    def counted(self, planned, leaves):
        served[planned.warm.plan.route.variant.method.name] += 1
        return serve(self, planned, leaves)

    with pytest.MonkeyPatch.context() as patch, sb.install():
        patch.setattr(Shortcut, "observe", observe_at_once)
        patch.setattr(Family, "members", symbols_first)
        patch.setattr(Programs, "serve", counted)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with installed():
        return (yield)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"symbolic programs served {served['symbolic']} calls")
