import sys

import jax
import jax.extend.core as jex
import pytest
from cases import CASES, prepared
from helpers import masked

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._masking.rules.unsupported import UNSUPPORTED
from shapebuckets._masking.table import BUILT_IN
from shapebuckets._program.jaxprs import nested


@pytest.mark.parametrize("name", CASES)
def test_matches_jit_with_poisoned_padding(name):
    function, dims, calls = prepared(name)
    sb.check(masked(function, dims), calls, rtol=2e-4, atol=2e-4)


def test_each_rule_has_a_case():
    used = set()
    for name in CASES:
        function, _, calls = prepared(name)
        jaxpr = _jax.to_base_primitives(jax.make_jaxpr(function)(*calls[0]))
        used |= {equation.primitive.name for each in nested(jaxpr) for equation in each.eqns}
    installed = {primitive.name for primitive in _jax.own_primitives()}
    untested = (BUILT_IN.keys() & installed) - used
    # `jax.numpy` does not emit these with a varying size. Each shares its rule with one above.
    assert untested <= {
        *("call", "closed_call", "eval_jaxpr"),
        *("dce_sink", "stage", "empty", "empty2"),
        *(name for name, entry in BUILT_IN.items() if entry.family == "devices"),  # on meshes
        "debug_print",  # it has no result to compare; see test_printing.py
        *("debug_callback", "io_callback", "pure_callback"),  # see test_callbacks.py
        *("philox2x32", "philox4x32", "threefry4x32", "raw_bits"),
        "iota_2x32_shape",  # only eager code has it; see test_process_wide.py
    }


def test_each_lax_primitive_is_ruled_or_listed_as_unsupported():
    modules = [module for name, module in sys.modules.items() if name.startswith("jax._src.lax.")]
    modules += [jax.lax, jax.lax.linalg, jex.primitives]
    members = (member for module in modules for member in vars(module).values())
    in_lax = {member.name for member in members if isinstance(member, jex.Primitive)}
    listed = {name for names in UNSUPPORTED.values() for name in names}
    assert not listed & BUILT_IN.keys()
    assert in_lax - listed - BUILT_IN.keys() == set()
