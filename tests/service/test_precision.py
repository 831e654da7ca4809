"""A CPU multiplies in float32 whatever it is asked, so these read what XLA is asked for."""

import re

import jax
import numpy as np
import pytest
from checkpoints import write_llama

from shapebuckets_service.models import served


@pytest.mark.parametrize("options", [{}, {"fast_matmul": True}])
def test_a_checkpoint_multiplies_in_float32_unless_it_is_told_to_be_quick(tmp_path, options):
    model = served.from_checkpoint(".", write_llama(tmp_path), 64, **options)
    prompt = np.array(["ab"], object)

    jax.config.update("jax_dump_ir_to", str(dumps := tmp_path / "programs"))
    try:
        assert len([*model.function(prompt, max_tokens=2)]) == 2
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = [file.read_text() for file in dumps.glob("*.mlir")]
    products = [re.findall(r"stablehlo\.dot_general.*", each) for each in programs]
    assert sum(map(bool, products)) == 2  # the prompt's program, and the next token's
    assert {"HIGHEST" in line for each in products for line in each} == {not options}
