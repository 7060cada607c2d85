"""The pure-Python twin of the C core, and the specification of both.

Every name here has a namesake in `native/` that gives the same results, or a shortcut to them.
"""

from typing import Final

from otel_infer._recording.twin.bypass import Bypass
from otel_infer._recording.twin.encode import encode_chrome, encode_otlp
from otel_infer._recording.twin.recorder import Recorder
from otel_infer._recording.twin.skim import skim_profile
from otel_infer._recording.twin.stopwatch import Stopwatch

NAME: Final = "pure-Python core"

__all__ = [
    "NAME",
    "Bypass",
    "Recorder",
    "Stopwatch",
    "encode_chrome",
    "encode_otlp",
    "skim_profile",
]
