"""The ladders that the dashboard and `tune` advise."""

import bisect
import contextlib
import itertools
import json
import urllib.request

import jax.numpy as jnp
import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets._observe.tuning import Suggestion
from shapebuckets.hosting import as_code, suggest
from shapebuckets_service import tune

POWERS = [8, 16, 32, 64, 128]


def count_slowly(x):
    """The number of elements, at a cost for each that outweighs the cost of a call."""
    return jnp.cos(x[..., None] * np.zeros(16, "f4")).sum() / 16


@pytest.mark.parametrize("rungs", [[256], [8, 16, 32, 64, 128, 256]])
def test_sizes_close_together_get_one_rung_and_the_last_stays(rungs):
    best = suggest(dict.fromkeys(range(130, 141), 20), rungs)
    assert (best.rungs, best.saving) == ([*POWERS, 140, 256], pytest.approx(1 - 140 / 256))


def test_a_few_calls_do_not_get_a_rung_each():
    assert suggest({5: 1, 6: 1}, [8]).rungs == [8]


@pytest.mark.parametrize("outliers", [{5000: 1}, {5000: 1, 5001: 1, 5002: 1}])
def test_an_outlier_gets_no_rung(outliers):
    best = suggest({140: 399, **outliers}, [256, 8192])
    assert best.rungs == [*POWERS, 140, 256, 512, 1024, 2048, 4096, 8192]
    assert 5000 in suggest({140: 380, 5000: 20}, [256, 8192]).rungs


@pytest.mark.parametrize("seed", range(5))
def test_advice_that_has_been_followed_is_not_given_again(seed):
    sizes = np.random.default_rng(seed).lognormal(4, 0.2 + seed / 4, 2000).astype(int) + 1
    histogram = dict(zip(*(x.tolist() for x in np.unique(sizes, return_counts=True)), strict=True))
    best = suggest(histogram, [2**k for k in range(3, 14)])
    assert best.saving > 0.05
    assert suggest(histogram, best.rungs).saving == 0


def test_a_size_just_past_the_traffic_is_not_padded_to_the_last_rung():
    ladders = {"n": {"code": "", "listed": [], "max": 2048}}
    code = as_code(ladders, {"n": [256, 2048]}, {"n": Suggestion([140, 2048], 0)})
    assert code == f"buckets={[*POWERS, 140, 256, 512, 1024, 2048]}"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_added_rungs_are_the_best_ones(count):
    histogram = {9: 40, 11: 3, 13: 25, 17: 9, 20: 30, 21: 2, 29: 11, 35: 6, 50: 4}

    def total(ladder):
        return sum(n * min(r for r in ladder if r >= size) ** 2 for size, n in histogram.items())

    best = suggest(histogram, [64], count, lambda rung: rung**2).rungs
    every = ([*POWERS, *some] for some in itertools.combinations(histogram, count))
    assert (len(best), total(best)) == (4 + count, min(map(total, every)))


def card_of(f):
    with (
        contextlib.closing(sb.serve_metrics(0)) as server,
        urllib.request.urlopen(f"{server.url}/dashboard/data") as response,
    ):
        functions = json.load(response)["functions"]
    return next(each for each in functions if each["name"] == f.stats().name)


def advice_for(f):
    return card_of(f)["better_buckets"]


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
        f = sb.bucketed(dims, **options)(count_slowly)
        for n in [*range(130, 141)] * 3:
            f(np.ones((n, 3), "f4"))
        return f

    f = after_traffic(buckets=buckets)
    tuned = after_traffic(**eval(f"dict({advice_for(f)})"))
    assert tuned.stats().waste < 0.05 < 0.4 < f.stats().waste
    assert advice_for(tuned) is None
    assert tuned(np.ones(far, "f4")) == f(np.ones(far, "f4")) == np.prod(far)


def after(sizes, dims="n, _", **options):
    f = sb.bucketed({"x": dims}, **options)(count_slowly)
    for n in sizes:
        f(np.ones((n, 3), "f4"))
    return f


def tuned_by_the_command(f, capsys, count=None):
    with contextlib.closing(sb.serve_metrics(0)) as server:
        tune.run(server.url, count, None)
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


def test_advice_keeps_adaptive(capsys):
    traffic, ladder = [*range(130, 141)] * 3, sb.Adaptive(5)
    f = after(traffic, buckets=ladder)
    assert advice_for(f) is tuned_by_the_command(f, capsys) is None
    f = after(traffic, "n, m", buckets={"n": ladder})
    for code in advice_for(f), tuned_by_the_command(f, capsys):
        advised = eval(f"dict({code})")["buckets"]
        assert (advised["n"], advised["m"][0]) == (ladder, 3)


@pytest.mark.parametrize(
    ("ladder", "traffic", "advised"),
    [
        (sb.Multiples(512), [9, 10, 11] * 4, sb.Multiples(16)),
        (sb.Multiples(512, max=9000), [9, 10, 11] * 4, sb.Multiples(16, max=9000)),
        (sb.Multiples(128), [*range(130, 141)], sb.Multiples(32)),
    ],
)
def test_multiples_get_a_smaller_step(ladder, traffic, advised, capsys):
    f = after(traffic, buckets=ladder)
    for code in advice_for(f), tuned_by_the_command(f, capsys):
        assert eval(f"dict({code})")["buckets"] == advised
    followed = after(traffic, buckets=advised)
    assert followed.stats().waste < f.stats().waste - 0.3
    assert advice_for(followed) is None


def test_a_pasted_ladder_is_not_spelt_out_when_it_is_fitted_again():
    pasted = [*POWERS, 140, *(2**k for k in range(8, 32))]
    code = advice_for(after([140, 300] * 20, "n, m", buckets={"n": pasted, "m": [3, *pasted]}))
    assert (code.count("2**k"), "2147483648" in code) == (2, False)
    assert eval(f"dict({code})")["buckets"] == {"n": sorted([*pasted, 300]), "m": [3, *pasted]}


def saving(function, name, *shapes, dims=None):
    f = sb.bucketed(dims)(function)
    for _ in range(10):
        f(*(np.ones(shape, "f4") for shape in shapes))
    return card_of(f)["sizes"][name]["suggested"]["saving"], advice_for(f)


def test_a_promise_is_of_the_whole_function():
    def total(x, y):
        return x.sum() + y.sum()

    dims = {"x": "n", "y": "m"}
    assert saving(total, "m", 2**20, 140, dims=dims) == (pytest.approx(0, abs=1e-3), None)
    assert 0.3 < saving(total, "m", 128, 140 * 2**13, dims=dims)[0] < 1 - 140 / 256


def test_a_promise_follows_the_programs_cost():
    def promised(function, shape):
        return saving(function, "n", shape, dims={"x": "n, _"})[0]

    linear = 1 - 140 / 256
    assert promised(lambda x: x.sum(), (140, 1)) < 0.01  # the call itself is most of its time
    assert promised(count_slowly, (140, 512)) == pytest.approx(linear, abs=0.02)
    quadratic = promised(lambda x: count_slowly(x @ x.T), (140, 2))
    assert quadratic == pytest.approx(1 - (1 - linear) ** 2, abs=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: count_slowly(x[x[:, 0] > 0]),
        lambda x: count_slowly(x[: int(0.8 * len(x))]),
    ],
    ids=["a size from data", "a length with no formula"],
)
def test_lengths_that_the_arguments_do_not_show_are_priced(function):
    f = sb.bucketed({"x": "n, _"})(function)
    for n in range(130, 141):
        f(np.ones((n, 512), "f4"))
    assert 0.3 < card_of(f)["sizes"]["n"]["suggested"]["saving"] < 0.5


def test_a_function_that_masks_by_hand_is_priced_by_its_elements():
    f = sb.pad_to_bucket({"x": "n"})(lambda x: x.sum())
    for _ in range(10):
        f(np.ones(140, "f4"))
    dimension = card_of(f)["sizes"]["n"]
    assert dimension["curve"]["measure"] == "elements"
    assert dimension["suggested"]["saving"] == pytest.approx(1 - 140 / 256)
