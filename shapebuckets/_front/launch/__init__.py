"""What `python -m shapebuckets` needs before JAX is imported. It uses only the standard library."""

import sys


def is_starting() -> bool:
    """Whether Python is importing this package only to find its `__main__`."""
    # Until `-m` has found its module, "-m" stands in `sys.argv` in place of the module's name.
    if sys.argv[:1] != ["-m"] or len(sys.orig_argv) <= len(sys.argv):
        return False
    module = sys.orig_argv[-len(sys.argv)]
    if module.startswith("-"):  # as in `-mshapebuckets` and `-umshapebuckets`
        module = module.partition("m")[2]
    return module == "shapebuckets"
