"""Imports the library while JAX lacks one private name, and then uses each feature.

JAX needs the name itself, so it is put back after the import. Each name gets a process, forked
from one that has imported JAX and started no backend. It prints a line of JSON for each.
"""

import json
import logging
import os
import pkgutil
import sys
import tempfile
import types
import warnings

import jax
import jax.extend.core  # it uses some of the names as it is imported
import jax.numpy as jnp
import numpy as np

SIZES = (9, 12, 10, 11)


def import_without(name):
    module, _, path = name.partition(":")
    *parents, last = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{parents[0] if parents else ''}")
    # Of a shared module such as `operator`, or of an instance, only JAX's own name can go.
    owner, last = (
        (owner, last) if isinstance(owner, type) else (sys.modules[module], path.split(".")[0])
    )
    saved = vars(owner)[last]
    if last.endswith("_lowerings"):  # JAX itself uses these while the library is imported
        owner.__class__ = type("Hiding", (types.ModuleType,), {last: property()})
    else:
        delattr(owner, last)
    try:
        import shapebuckets
    finally:
        if last not in vars(owner):
            setattr(owner, last, saved)
    return shapebuckets


def agrees(f, plain):
    rows = (np.arange(n, dtype=np.float32) - 3 for n in SIZES[:2])
    return all(np.allclose(f(x), plain(jnp.asarray(x))) for x in rows)


def outcomes(sb, folder):
    def bucketed(function, transform=lambda f: f):
        return agrees(transform(sb.bucketed({"x": "n"})(function)), transform(function))

    def under_the_mode():
        total = jax.jit(lambda x: x.sum())
        with sb.install():
            return all(total(np.ones(n)) == n for n in SIZES)

    uses = {
        "disk": lambda: sb.enable_disk_cache(folder) is None,
        "decorator": lambda: bucketed(lambda x: x - jnp.einsum("n,n,n", x, x, x) / x.shape[0]),
        "mask": lambda: bucketed(lambda x: x[x > 0].mean()),
        "scan": lambda: bucketed(lambda x: jax.lax.associative_scan(jnp.add, x)),
        "grad": lambda: bucketed(lambda x: (x * x).mean(), jax.grad),
        "mode": under_the_mode,
        "report": lambda: sb.compile_report().count > 0,
    }
    for use, works in uses.items():
        try:
            yield use, "right" if works() else "wrong"
        except (ImportError, jax.errors.NonConcreteBooleanIndexError) as error:
            yield use, str(error)


def main(name):
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("shapebuckets").addHandler(handler)
    try:
        sb = import_without(name)
    except ImportError as error:
        return {"import": str(error)}, said
    warnings.simplefilter("ignore", sb.FallbackWarning)
    with tempfile.TemporaryDirectory() as folder:
        return dict(outcomes(sb, folder)), said


if __name__ == "__main__":
    for each in sys.argv[1:]:
        if not os.fork():
            print(json.dumps([each, *main(each)]), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, each
