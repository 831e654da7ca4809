"""Tells an exception that a signal handler raised from one that the interrupted code did.

Python runs a handler between any two instructions, so its exception can surface anywhere. Code that
catches errors in order to try another way must let that one pass.
"""

import itertools
import signal
import traceback
from types import FrameType


def reraise_if_from_a_signal(error: BaseException) -> None:
    cause: BaseException | None = error
    while cause:
        if any(is_a_handler(frame) for frame, _ in traceback.walk_tb(cause.__traceback__)):
            raise error
        cause = cause.__cause__


def is_a_handler(frame: FrameType) -> bool:
    """A handler may have put the old one back, or deleted its arguments, but seldom both."""
    handlers = map(signal.getsignal, signal.valid_signals())
    if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
        return True
    # Its last two arguments are the signal's number and the frame that it interrupted.
    variables = [*frame.f_locals.values()] if frame.f_back else []
    values = [x for each in variables for x in (each if type(each) is tuple else [each])]
    pairs = itertools.pairwise(values)
    return any(type(number) is int and interrupted is frame.f_back for number, interrupted in pairs)
