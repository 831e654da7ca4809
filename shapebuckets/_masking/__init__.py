"""Evaluates a symbolic trace at padded shapes, so that the padding changes nothing.

The invariant: data sits at the front of each axis, and the padding behind it holds garbage, NaN
included. A primitive that mixes values along a varying axis first selects its neutral value into
the padding. It never multiplies by a mask, because 0 * NaN is NaN.

A rule may not assume that it can prove what is true of its sizes. Two axes that must be equal may
have unrelated expressions and different capacities, and the least value of a length may be
negative. What always holds is that the equation is valid at the true sizes, and that each of those
fits its capacity.
"""

from . import rules as rules  # importing them fills the table
