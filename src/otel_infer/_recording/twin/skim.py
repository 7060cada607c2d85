"""Tells cheaply whether one of ONNX Runtime's profiles repeats another, but for its times."""


def skim_profile(content: bytes, /) -> tuple[bytes, bytes] | None:
    """The profile's outline, and each event's `ts`, `dur` and `tid` as 64-bit integers.

    Two profiles with one outline have the same events, with the same names, operators, providers,
    sizes and shapes. None means that only decoding can tell, which is always so here: in Python,
    skimming would cost more than it saves.
    """
    return None
