"""The ladders that the dashboard and `tune` advise."""

import contextlib
import json
import urllib.request

import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets.hosting import as_code, suggest


@pytest.mark.parametrize("rungs", [[256], [8, 16, 32, 64, 128, 256]])
def test_sizes_close_together_get_one_rung_and_the_last_stays(rungs):
    best = suggest(dict.fromkeys(range(130, 141), 20), rungs)
    assert (best.rungs, best.saving) == ([140, 256], pytest.approx(1 - 140 / 256))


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
    assert code == "buckets=[140, 256, 512, 1024, 2048]"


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
        ({"x": "n, m"}, {"n": sb.Multiples(256, max=512), "m": sb.Multiples(3)}, (512, 700)),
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
