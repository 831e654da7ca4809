"""`benchmarks/soak.py` is the long form, and measures memory too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import masked

import shapebuckets as sb


@pytest.mark.filterwarnings("ignore::shapebuckets.CacheWarning")
def test_eight_threads_get_right_answers_while_buckets_are_evicted():
    cache = sb.Cache(maxsize=6)
    f = masked(lambda x: (x.min(), x.cumsum()), cache=cache, returns="numpy")

    def wrong_answers(seed):
        rng = np.random.default_rng(seed)
        sizes = np.where(rng.random(2500) < 0.002, 1 << rng.integers(0, 8, 2500), 0)
        sizes = np.where(sizes, sizes, rng.integers(129, 2129, 2500))
        results = ((n, f(np.ones(n, np.int32))) for n in sizes)
        return [n for n, (least, sums) in results if (least, sums[-1], len(sums)) != (1, n, n)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(wrong_answers, range(8))) == [[]] * 8
    assert (f.stats().calls, len(cache)) == (20_000, 6)
    assert f.stats().evictions > 10
