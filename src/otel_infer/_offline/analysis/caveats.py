"""What an analysis cannot know, in the words that `report` and `explain` share."""

from typing import Final

CANNOT_TELL: Final = (
    "a pause, a garbage collection or a wait for a core cannot be told from a slow job"
)
NO_SHAPES: Final = "Input shapes are unknown, so a larger input would look like slow jobs."
MAY_BE_SLOW: Final = "If Detail kept only slow runs, then this baseline is slow too."
DEVICE_FIRST: Final = (
    "Jobs on the host may only have waited for the device, so device jobs get their part of the "
    "gap first."
)
NO_ORDINARY_RUN: Final = "the files hold no other ordinary run with jobs at the same input shape"


def counted(count: int, noun: str = "run") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
