"""Evaluates a symbolic trace at padded shapes, so that the padding changes nothing.

The invariant: data sits at the front of each axis, and the padding behind it holds garbage, NaN
included. A primitive that mixes values along a varying axis first selects its neutral value into
the padding. It never multiplies by a mask, because 0 * NaN is NaN.

A rule cannot count on proving facts about its sizes, even true ones. Two axes that must be equal
may have unrelated expressions and different capacities, and the lower bound of a length may be
negative. Two things always hold: the equation is valid at the true sizes, and each true size fits
its capacity.
"""

from . import rules as rules  # importing them fills the table
