"""A model whose bucketed function reads state that its plain Python sets."""

import numpy as np
from workers import body_of, running

MODEL = """
import types
import numpy as np
import shapebuckets as sb
from shapebuckets_service import Model

state = types.SimpleNamespace(pairs=0, sign=1)

@sb.bucketed({"x": "n"})
def function(x):
    return (x.sum() if state.sign > 0 else -x.sum()) / state.pairs

def run(x, sign=1):
    state.pairs, state.sign = max(len(x) // 2, 1), sign
    return np.asarray(function(x))

example, options = {"x": np.ones(2, np.float32)}, {"dims": {"x": "n"}, "max_sizes": {"n": 20}}
model = Model("m", run, example, parameters={"sign": int}, **options)
"""


def test_a_stored_length_is_served_with_no_compile_and_another_program_is_the_servers_fault(
    tmp_path,
):
    (tmp_path / "model.py").write_text(MODEL)
    with running(f"{tmp_path / 'model.py'}:model", "--max-batch", 1) as worker:
        before = worker.compiles()
        odd = body_of(x=np.ones(19, np.float32)) | {"parameters": {"sign": -1}}
        assert worker.request("/v2/models/m/infer", odd)[0] == 500
        worker.wait_for_log("changed state")
        for n in range(1, 19):
            status, answer = worker.infer("m", x=np.full(n, 6, np.float32))
            assert status == 200, answer
            np.testing.assert_allclose(answer["outputs"][0]["data"], [6 * n / max(n // 2, 1)], 1e-6)
        assert worker.compiles() == before
