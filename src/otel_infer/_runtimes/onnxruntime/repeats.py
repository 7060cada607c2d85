"""Reads a live session's profiles, which mostly repeat one another but for their times."""

import struct
from typing import Final

from otel_infer._recording import core
from otel_infer._runtimes.onnxruntime import profile

_TIMES: Final = struct.Struct("=qqq")
_OUTLINE_BYTES_KEPT: Final = 4 * 2**20  # about 30,000 nodes


class RepeatReader:
    """Decodes a profile only if none with its outline is remembered."""

    def __init__(self) -> None:
        self._reader = profile.ProfileReader()
        self._meanings: dict[bytes, list[profile.Meaning]] = {}
        self._kept_bytes = 0

    def runs(self, content: bytes) -> list[profile.ProfiledRun]:
        """Raises ValueError."""
        skimmed = core.skim_profile(content)
        if skimmed is None or len(skimmed[0]) > _OUTLINE_BYTES_KEPT:
            return self._reader.runs(profile.decode(content))
        outline, times = skimmed
        meanings = self._meanings.get(outline) or self._learn(outline, content)
        return self._reader.gather(*profile.sort_out(meanings, _TIMES.iter_unpack(times)))[0]

    def _learn(self, outline: bytes, content: bytes) -> list[profile.Meaning]:
        meanings = list(map(self._reader.meaning, profile.decode(content)))
        if self._kept_bytes + len(outline) > _OUTLINE_BYTES_KEPT:
            self._meanings, self._kept_bytes = {}, 0
        self._meanings[outline] = meanings
        self._kept_bytes += len(outline)
        return meanings
