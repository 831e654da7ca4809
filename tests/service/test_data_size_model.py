"""A model whose result's length depends on the data, in a real worker."""

import numpy as np
from workers import running

MODEL = """
import jax.numpy as jnp
import numpy as np
import shapebuckets as sb
from shapebuckets_service import Model

@sb.bucketed({"x": "n"}, buckets=[16])
def function(x):
    return {"kept": x[x > 0], "steps": jnp.linspace(0, 1, x.max().astype(int))}

select = Model("select", function, {"x": np.full(4, 5, np.float32)}, max_sizes={"n": 16})
"""


def test_every_count_is_served_with_no_compile(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    with running(f"{tmp_path / 'model.py'}:select", "--max-batch", 1) as worker:
        before = worker.compiles()
        for values in ([0, -1], [1], [16, 2, -3, 4]):
            x = np.array(values, np.float32)
            status, answer = worker.infer("select", x=x)
            assert status == 200, answer
            kept, steps = (output["data"] for output in answer["outputs"])
            assert kept == x[x > 0].tolist()
            np.testing.assert_allclose(steps, np.linspace(0, 1, max(values)), atol=1e-6)
        status, answer = worker.infer("select", x=np.array([17], np.float32))
        assert (status, "past the last bucket" in answer["error"]) == (400, True)
        assert worker.compiles() == before
