"""The Python state that a trace read, so that a change in it can be noticed with no new trace.

    def mean(x):
        return x.sum() / model.count

`_jax/watching.py` notes that the code of `mean` ran. `reads.py` finds the path `model.count` in
that code. `walk.py` follows the path, and makes a snapshot of two entries: the global `model`, and
its `count`. Checking those takes about a microsecond, and a change to `model.steps` is ignored.

Whatever cannot be followed, such as a clock or a file, counts as changed. That costs a new trace,
but never gives a wrong result.
"""
