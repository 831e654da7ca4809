"""A model that needs its size as an int, in a real worker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from workers import running

MODEL = """
import numpy as np
import shapebuckets as sb
from shapebuckets_service import Model

@sb.bucketed({"x": "n"}, name="taper", buckets=[8, 2048])
def function(x):
    return (x * np.hanning(len(x)))[: int(0.8 * len(x))] / len(x)

taper = Model("taper", function, {"x": np.ones(4, np.float32)}, max_sizes={"n": 1500})
"""


def test_new_sizes_are_traced_but_compile_nothing(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    with running(f"{tmp_path / 'model.py'}:taper", "--max-batch", 2) as worker:
        before, traces = worker.compiles(), worker.metric("traces_total")
        xs = [np.arange(n, dtype=np.float32) for n in (1, 2, 7, *range(1101, 1109), 1500)]
        with ThreadPoolExecutor(4) as pool:
            answers = [*pool.map(lambda x: worker.infer("taper", x=x), xs)]
        for x, (status, answer) in zip(xs, answers, strict=True):
            assert status == 200, answer
            expected = (x * np.hanning(len(x)))[: int(0.8 * len(x))] / len(x)
            np.testing.assert_allclose(answer["outputs"][0]["data"], expected, atol=1e-5)
        assert worker.compiles() == before
        assert traces < worker.metric("traces_total") <= traces + len(xs)
