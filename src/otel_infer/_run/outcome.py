"""How a job or a run ended."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a job or a run ended. Times are on the clock of `time.monotonic_ns()`."""

    start_ns: int
    end_ns: int
    error: BaseException | None = None

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns
