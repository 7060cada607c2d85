"""The warning about events that have a duration and are in no run."""

from collections import Counter
from typing import Final

from otel_infer._offline.importers.source import Source

_CATEGORIES_LISTED: Final = 12


def warn_of_unused(counts: Counter[str], source: Source) -> None:
    ordered = sorted((+counts).items(), key=lambda pair: (-pair[1], pair[0]))
    parts = [f"{name[:60] or '(unnamed)'} ({count})" for name, count in ordered]
    if rest := sum(count for _, count in ordered[_CATEGORIES_LISTED:]):
        parts[_CATEGORIES_LISTED:] = [f"others ({rest})"]
    if parts:
        source.warn(f"left out events with a duration: {', '.join(parts)}")
