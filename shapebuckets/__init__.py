"""Compile a JAX function once per bucket of sizes, with the padding masked for you.

PYTEST_DONT_REWRITE: without this mark, our plugin makes pytest warn if this was imported first.
"""

from ._front.launch import imports as _launch

# `python -m shapebuckets` must leave JAX for the program to import; `launch/imports.py` says why.
if not _launch.is_finding_main():
    from ._engine.arguments.examples import each
    from ._engine.compiling.cache import Cache
    from ._engine.compiling.disk import enable_disk_cache
    from ._engine.methods.manual import mask, size
    from ._engine.transfers.padded import Padded
    from ._errors import (
        CacheWarning,
        CompileForbiddenError,
        FallbackWarning,
        LostUpdateWarning,
        PaddingWarning,
        SizeError,
        UnsupportedError,
    )
    from ._front.bucketed import Bucketed
    from ._front.check import check
    from ._front.decorators import bucketed, filter_bucketed, pad_to_bucket
    from ._front.fold import fold
    from ._front.mode.install import install, paused, uninstall
    from ._front.mode.install import load_ipython_extension as load_ipython_extension
    from ._front.mode.install import unload_ipython_extension as unload_ipython_extension
    from ._front.no_compiles import no_compiles
    from ._masking.table import register_rule
    from ._observe import metrics as _metrics  # noqa: F401  (it registers the collector)
    from ._observe.dashboard.server import serve_metrics
    from ._observe.report import compile_report
    from ._program.data.datasize import as_size
    from ._program.data.selection import compress, prefix
    from ._sizes.fitting import fit_buckets
    from ._sizes.ladders import Adaptive, Multiples, PowersOfTwo

    _launch.note_loaded()

__all__ = [
    "Adaptive",
    "Bucketed",
    "Cache",
    "CacheWarning",
    "CompileForbiddenError",
    "FallbackWarning",
    "LostUpdateWarning",
    "Multiples",
    "Padded",
    "PaddingWarning",
    "PowersOfTwo",
    "SizeError",
    "UnsupportedError",
    "as_size",
    "bucketed",
    "check",
    "compile_report",
    "compress",
    "each",
    "enable_disk_cache",
    "filter_bucketed",
    "fit_buckets",
    "fold",
    "install",
    "mask",
    "no_compiles",
    "pad_to_bucket",
    "paused",
    "prefix",
    "register_rule",
    "serve_metrics",
    "size",
    "uninstall",
]
