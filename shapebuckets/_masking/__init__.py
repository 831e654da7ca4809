"""Evaluates a symbolic trace at padded shapes, so that the padding changes nothing.

The invariant: data sits at the front of each axis, and the padding behind it holds garbage, NaN
included. A primitive that mixes values along a varying axis first selects its neutral value into
the padding. It never multiplies by a mask, because 0 * NaN is NaN.
"""

from . import rules as rules  # importing them fills the table
