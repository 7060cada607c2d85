"""The pure-Python twin of the C core, and the specification of both.

Every name here has a namesake in `native/` that gives the same results, but that `Gauge`
reads no counters.
"""

from typing import Final

from otel_infer._core.twin.encode import encode_chrome, encode_otlp
from otel_infer._core.twin.gauge import Gauge
from otel_infer._core.twin.insisting import insisting
from otel_infer._core.twin.recorder import Recorder
from otel_infer._core.twin.stopwatch import Stopwatch

NAME: Final = "pure-Python core"

__all__ = ["NAME", "Gauge", "Recorder", "Stopwatch", "encode_chrome", "encode_otlp", "insisting"]
