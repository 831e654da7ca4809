import itertools
from collections import Counter

import numpy as np
import pytest
from helpers import masked, normal

import shapebuckets as sb


@pytest.mark.parametrize(
    ("buckets", "rungs"),
    [
        (sb.PowersOfTwo(), [8, 16, 32, 64]),
        (sb.PowersOfTwo(min=1), [1, 2, 4, 8, 16, 32, 64]),
        (sb.PowersOfTwo(min=12, max=50), [12, 16, 32, 50]),
        (sb.PowersOfTwo(steps=2), [8, 12, 16, 24, 32, 48, 64]),
        (sb.PowersOfTwo(min=16, steps=3), [16, 22, 27, 32, 43, 54]),
        (
            sb.PowersOfTwo(min=2, steps=4),
            [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56],
        ),
        (sb.Multiples(20), [20, 40, 60]),
        (sb.Multiples(20, max=50), [20, 40, 50]),
        ([50, 10, 10], [10, 50]),
        (np.array([7, 70]), [7, 70]),
        ({"n": [25, 50]}, [25, 50]),
    ],
)
def test_each_size_takes_the_least_rung_that_holds_it(buckets, rungs):
    f = masked(lambda x: x, buckets=buckets)
    for n in range(1, 51):
        assert f.explain(normal(n)).bucket == {"n": min(r for r in rungs if r >= n)}


def test_a_ladder_for_each_dimension():
    f = masked(lambda x: x.sum(), {"x": "b, n, d"}, buckets={"b": [1, 4], "n": sb.Multiples(10)})
    assert f.explain(normal(2, 11, 3)).bucket == {"b": 4, "n": 20, "d": 8}


@pytest.mark.parametrize(
    "make",
    [
        lambda: sb.PowersOfTwo(min=0),
        lambda: sb.PowersOfTwo(max=4),
        lambda: sb.PowersOfTwo(steps=1.5),
        lambda: sb.Multiples(-1),
        lambda: sb.Adaptive(0),
        lambda: sb.Cache(0),
    ],
)
def test_bad_parameters_are_named(make):
    with pytest.raises((TypeError, ValueError), match=r"min|steps|step|budget|maxsize"):
        make()


@pytest.mark.parametrize("cost", [None, lambda rung: rung**2, lambda rung: 50 + rung // 16])
@pytest.mark.parametrize("seed", range(20))
def test_fit_buckets_matches_brute_force(seed, cost):
    rng = np.random.default_rng(seed)
    sizes = rng.choice(rng.integers(1, 200, 11), 60).tolist()
    count = min(seed % 5 + 1, len(set(sizes)))

    def total(rungs):
        return sum((cost or int)(min(r for r in rungs if r >= size)) for size in sizes)

    *lower, top = sorted(set(sizes))
    best = min(total((*some, top)) for some in itertools.combinations(lower, count - 1))
    rungs = sb.fit_buckets(sizes, count, cost)
    assert (len(rungs), total(rungs)) == (count, best)
    assert sb.fit_buckets(Counter(sizes), count, cost) == rungs


def test_fit_buckets_edge_cases():
    assert sb.fit_buckets([0, 5, 5, 9], 4) == [5, 9]
    assert len(sb.fit_buckets(range(1, 5001), 24)) == 24
    for sizes, cost, message in [
        ([0], None, "no sizes"),
        ([-1], None, "negative"),
        ([1, 2], lambda r: -r, "fall"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.fit_buckets(sizes, 2, cost)


def test_the_histogram_is_exact_for_small_sizes_and_bounded_for_large_ones():
    f = sb.bucketed(size_argnames="n", buckets=[2**20])(lambda n: n)
    for n in [5, 5, 1000, *range(600_001, 603_000)]:
        f(n)
    sizes = f.stats().sizes["n"]
    assert (sizes[5], sizes[1000], sum(sizes.values())) == (2, 1, 3002)
    assert len(sizes) <= 6
    assert max(sizes) >= 602_999
