"""Exports Chrome trace JSON, which Perfetto shows."""

from typing import Final

CHROME_TRACE_MAX_BYTES: Final = 256 * 2**20  # Perfetto's UI crashes near 1 GB
CHROME_TRACE_MAX_FILES: Final = 8
