"""Tells cheaply whether one of ONNX Runtime's profiles repeats another, but for its times."""

import struct
from typing import Final

SKIMMED_TIMES: Final = struct.Struct("=qqq")  # an event's ts and dur, in microseconds, and its tid


def skim_profile(content: bytes, /) -> tuple[bytes, bytes] | None:
    """The profile's outline, and each event's SKIMMED_TIMES.

    Two profiles with one outline have the same events, with the same names, operators, providers,
    sizes and shapes. None means that only decoding can tell, which is always so here: in Python,
    skimming would cost more than it saves.
    """
    return None
