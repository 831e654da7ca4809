"""Makes a parallel scan one equation, so that its trace is the same at every length.

`lax.associative_scan` halves its length in Python until one element is left, and so does the
derivative of `jnp.prod`. The number of operations then depends on the length. In our traces,
`lax.associative_scan(jnp.add, x)` is instead

    y:f32[n] = combine_pairs[kind=prefixes, axis=0, combine={ lambda a:f32[] b:f32[]. add a b }] x

The halving waits until the equation is lowered or masked, when there is an int to halve. It pairs
the same elements as JAX does, so rounding and the gradient at a tie stay as they were.

`staging.py` makes the equation, if `pairwise.py` finds that the combining function treats each pair
by itself. `primitives.py` has the equation's derivatives and batching, and `trees.py` runs it.
"""
