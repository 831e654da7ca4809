"""Checks that a symbolic trace, evaluated at some sizes, is the program that `jit` traces there.

Python can tell a symbol from an int without leaving a guard, as `type(n)` does, and a global may
change between two traces. Comparing whole programs catches both.

JAX spells one operation in several ways, though. This is `x[1:] / n` at 5:

    with an int               with a symbol
    b = slice a 1:5           i = broadcast 1;   b = gather a i
    c = div b 5.0             n = size_value;    m = convert_element_type n;   c = div b m

So each value gets a number that stands for how it is computed, after constants are folded and all
ways to move elements are written alike. Equal numbers mean equal values. Unequal numbers may only
mean a spelling that is not known here. The call then uses a template: slower, but still correct.
"""
