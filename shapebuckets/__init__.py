"""Compile a JAX function once per bucket of sizes, with the padding masked for you."""

from ._decorator import bucketed
from ._errors import (
    CacheWarning,
    CompileForbiddenError,
    FallbackWarning,
    SizeError,
    UnsupportedError,
)
from ._function import Bucketed
from ._masking.table import register_rule
from ._observe import metrics as _metrics  # noqa: F401  (it registers the collector)
from ._observe.dashboard.server import serve_metrics
from ._padded import Padded
from ._runtime.cache import Cache
from ._runtime.disk import enable_disk_cache
from ._sizes.fitting import fit_buckets
from ._sizes.ladders import Adaptive, Multiples, PowersOfTwo
from ._tools.check import check
from ._tools.examples import each
from ._tools.fold import fold
from ._tools.manual import mask, pad_to_bucket, size
from ._tracing.datasize import compress, prefix

__all__ = [
    "Adaptive",
    "Bucketed",
    "Cache",
    "CacheWarning",
    "CompileForbiddenError",
    "FallbackWarning",
    "Multiples",
    "Padded",
    "PowersOfTwo",
    "SizeError",
    "UnsupportedError",
    "bucketed",
    "check",
    "compress",
    "each",
    "enable_disk_cache",
    "fit_buckets",
    "fold",
    "mask",
    "pad_to_bucket",
    "prefix",
    "register_rule",
    "serve_metrics",
    "size",
]
