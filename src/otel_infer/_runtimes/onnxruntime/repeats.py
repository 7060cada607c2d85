"""Reads a live session's profiles, which mostly repeat one another but for their times."""

from typing import Final, NamedTuple

from otel_infer._jobs import Job
from otel_infer._recording import core
from otel_infer._recording.twin.skim import SKIMMED_TIMES
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._runtimes.onnxruntime.profile import ProfiledRun

_OUTLINE_BYTES_KEPT: Final = 4 * 2**20  # about 30,000 nodes


class _Known(NamedTuple):
    meanings: tuple[profile.Meaning, ...]
    flat_run: int | None  # the run's event, if it is the only one, and has nodes that do not nest


class RepeatReader:
    """Decodes a profile only if none with its outline is remembered."""

    def __init__(self) -> None:
        self._reader = profile.ProfileReader()
        self._known: dict[bytes, _Known] = {}
        self._kept_bytes = 0

    def runs(self, content: bytes, *, may_stay_skimmed: bool = False) -> list[ProfiledRun]:
        """Raises ValueError."""
        skimmed = core.skim_profile(content)
        if skimmed is None or len(skimmed[0]) > _OUTLINE_BYTES_KEPT:
            return self._reader.runs(profile.decode(content))
        outline, times = skimmed
        meanings, flat_run = self._known.get(outline) or self._learn(outline, content)
        if may_stay_skimmed and flat_run is not None and _on_one_thread(times):
            ts, dur, tid = SKIMMED_TIMES.unpack_from(times, flat_run * SKIMMED_TIMES.size)
            return [ProfiledRun(ts * 1000, (ts + dur) * 1000, tid, [], (meanings, times))]
        return self._reader.gather(*profile.sort_out(meanings, SKIMMED_TIMES.iter_unpack(times)))[0]

    def _learn(self, outline: bytes, content: bytes) -> _Known:
        meanings = tuple(map(self._reader.meaning, profile.decode(content)))
        jobs = [meaning for meaning in meanings if isinstance(meaning, Job)]
        flat = jobs and meanings.count(True) == 1 and not any(map(profile.holds_subgraph, jobs))
        if self._kept_bytes + len(outline) > _OUTLINE_BYTES_KEPT:
            self._known, self._kept_bytes = {}, 0
        known = self._known[outline] = _Known(meanings, meanings.index(True) if flat else None)
        self._kept_bytes += len(outline)
        return known


def _on_one_thread(times: bytes) -> bool:
    thread_ids = memoryview(times).cast("q")[2::3].tobytes()
    return thread_ids[8:] == thread_ids[:-8]
