"""Compile a JAX function once per bucket of sizes, with the padding masked for you."""

from ._buckets.ladders import Adaptive, Multiples, PowersOfTwo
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
from ._observe import metrics as _metrics
from ._padded import Padded
from ._runtime.cache import Cache
from ._tracing.datasize import compress, prefix
