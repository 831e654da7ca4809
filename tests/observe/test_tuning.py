"""The ladders that the dashboard and `tune` advise."""

import bisect
import contextlib
import itertools
import json
import urllib.request

import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets.hosting import as_code, suggest
from shapebuckets_service import tune

POWERS = [8, 16, 32, 64, 128]


@pytest.mark.parametrize("rungs", [[256], [8, 16, 32, 64, 128, 256]])
def test_sizes_close_together_get_one_rung_and_the_last_stays(rungs):
    best = suggest(dict.fromkeys(range(130, 141), 20), rungs)
    assert (best.rungs, best.saving) == ([*POWERS, 140, 256], pytest.approx(1 - 140 / 256))


def test_a_few_calls_do_not_get_a_rung_each():
    assert suggest({5: 1, 6: 1}, [8]).rungs == [8]


@pytest.mark.parametrize("seed", range(5))
def test_advice_that_has_been_followed_is_not_given_again(seed):
    sizes = np.random.default_rng(seed).lognormal(4, 0.2 + seed / 4, 2000).astype(int) + 1
    histogram = dict(zip(*(x.tolist() for x in np.unique(sizes, return_counts=True)), strict=True))
    best = suggest(histogram, [2**k for k in range(3, 14)])
    assert best.saving > 0.05
    assert suggest(histogram, best.rungs).saving == 0


def test_a_size_just_past_the_traffic_is_not_padded_to_the_last_rung():
    ladders = {"n": {"code": "", "listed": [], "max": 2048}}
    code = as_code(ladders, {"n": [256, 2048]}, {"n": [140, 2048]})
    assert code == f"buckets={[*POWERS, 140, 256, 512, 1024, 2048]}"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_added_rungs_are_the_best_ones(count):
    histogram = {9: 40, 11: 3, 13: 25, 17: 9, 20: 30, 21: 2, 29: 11, 35: 6, 50: 4}

    def total(ladder):
        return sum(n * min(r for r in ladder if r >= size) ** 2 for size, n in histogram.items())

    best = suggest(histogram, [64], count, lambda rung: rung**2).rungs
    every = ([*POWERS, *some] for some in itertools.combinations(histogram, count))
    assert (len(best), total(best)) == (4 + count, min(map(total, every)))


def advice_for(f):
    with (
        contextlib.closing(sb.serve_metrics(0)) as server,
        urllib.request.urlopen(f"{server.url}/dashboard/data") as response,
    ):
        functions = json.load(response)["functions"]
    return next(each["better_buckets"] for each in functions if each["name"] == f.stats().name)


@pytest.mark.parametrize(
    ("dims", "buckets", "far"),
    [
        ({"x": "n, _"}, sb.PowersOfTwo(), (70_000, 1)),
        ({"x": "n, _"}, sb.PowersOfTwo(max=1000), (1000, 1)),
        ({"x": "n, _"}, [256, 300], (300, 1)),
        ({"x": "n, m"}, sb.PowersOfTwo(), (600, 700)),
        ({"x": "n, m"}, {"n": sb.PowersOfTwo(max=512), "m": sb.Multiples(3)}, (512, 700)),
        (None, sb.PowersOfTwo(), (600, 700)),
    ],
)
def test_the_code_works_as_pasted_and_keeps_the_functions_reach(dims, buckets, far):
    def after_traffic(**options):
        f = sb.bucketed(dims, **options)(lambda x: x.sum())
        for n in [*range(130, 141)] * 3:
            f(np.ones((n, 3), "f4"))
        return f

    f = after_traffic(buckets=buckets)
    tuned = after_traffic(**eval(f"dict({advice_for(f)})"))
    assert tuned.stats().waste < 0.05 < 0.4 < f.stats().waste
    assert advice_for(tuned) is None
    assert tuned(np.ones(far, "f4")) == f(np.ones(far, "f4")) == np.prod(far)


def after(sizes, dims="n, _", **options):
    f = sb.bucketed({"x": dims}, **options)(lambda x: x.sum())
    for n in sizes:
        f(np.ones((n, 3), "f4"))
    return f


def tuned_by_the_command(f, capsys, count=None):
    with contextlib.closing(sb.serve_metrics(0)) as server:
        tune.run(server.url, count, 1)
    _, _, rest = capsys.readouterr().out.partition(f"decorator of {f.stats().name}:\n")
    return rest.partition("\n")[0].strip() or None


@pytest.mark.parametrize("buckets", [sb.PowersOfTwo(), sb.PowersOfTwo(max=6000), [256, 5000, 9999]])
def test_advice_after_an_outlier_helps_and_pads_no_size_more_than_powers_of_two(buckets, capsys):
    traffic = [*range(130, 141)] * 10 + [5000]
    f = after(traffic, buckets=buckets)
    for code in advice_for(f), tuned_by_the_command(f, capsys), tuned_by_the_command(f, capsys, 1):
        ladder = eval(f"dict({code})")["buckets"]
        for n in range(1, 6001):
            assert ladder[bisect.bisect_left(ladder, n)] <= sb.PowersOfTwo().rung(n)
    traffic += range(141, 200)
    assert after(traffic, buckets=ladder).stats().waste < after(traffic).stats().waste - 0.1


@pytest.mark.parametrize("ladder", [sb.Multiples(128), sb.Adaptive(5)])
def test_advice_keeps_multiples_and_adaptive(ladder, capsys):
    traffic = [*range(130, 141)] * 3
    f = after(traffic, buckets=ladder)
    assert advice_for(f) is tuned_by_the_command(f, capsys) is None
    f = after(traffic, "n, m", buckets={"n": ladder})
    for code in advice_for(f), tuned_by_the_command(f, capsys):
        advised = eval(f"dict({code})")["buckets"]
        assert (advised["n"], advised["m"][0]) == (ladder, 3)
