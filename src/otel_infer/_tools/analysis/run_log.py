"""Keeps what is known of each single run of a model, failed ones included."""

import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from otel_infer._model import attributes as names
from otel_infer._model.records import Record
from otel_infer._tools.analysis.device import Launches
from otel_infer._tools.analysis.results import FindingRow, RunInfo
from otel_infer._tools.importers.values import VITALS

UNACCOUNTED: Final = "(in no job)"
FIRST_RUN: Final = "first_run"
UNKNOWN: Final = "unknown"
PREFILL: Final = "prefill"
DECODE: Final = "decode"
_CONTEXT_RATIO: Final = 1.5  # Decodes are alike if their contexts' lengths are within this,
_SHORT_CONTEXT: Final = 64  # or are too short to matter.
_SPAN_IS_MISSING: Final = "It was judged slow, but the span with its verdict is not in this file."


class PeerGroup(NamedTuple):
    """What runs must share to be compared, since a profiler or another input changes every job."""

    input_shapes: str
    profiled: bool
    step: str = ""
    # What else tells of its input's size: a decode's context, or the shapes of its first job.
    size: int | str = ""


class JobTimes(NamedTuple):
    """The self times of a run's jobs. They begin at `offset` in an array that many runs share."""

    names: Sequence[str]
    self_times: Sequence[int]
    offset: int
    unaccounted_ns: int
    launches: Launches | None = None


class Pause(NamedTuple):
    job: str
    cause: str
    duration_ns: int


def finite_number(value: object) -> float | None:
    """Read a finite number, which a backend may have turned into text or a decimal."""
    if value is None or type(value) is int:
        return value
    try:
        number = float(str(value))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() else number


def whole_number(value: object) -> int | None:
    """Read a count, a size or a duration, or return None if the value cannot be one."""
    number = finite_number(value)
    return int(number) if number is not None and 0 <= number < 2**63 else None


def text_in(attributes: Mapping[str, object], key: str) -> str:
    value = attributes.get(key)
    return value if isinstance(value, str) else ""


def with_verdict(info: RunInfo, attributes: Mapping[str, object]) -> RunInfo:
    return replace(
        info,
        cause=text_in(attributes, names.SLOW_CAUSE) or UNKNOWN,
        explanation=text_in(attributes, names.SLOW_EXPLANATION),
        typical_ns=whole_number(attributes.get(names.SLOW_TYPICAL_NS)),
        excess_ns=whole_number(attributes.get(names.SLOW_EXCESS_NS)),
        job=text_in(attributes, names.SLOW_JOB),
        own_work=attributes.get(names.SLOW_OWN_WORK) is True,
        vitals={key: n for key in VITALS if (n := whole_number(attributes.get(key))) is not None},
    )


def _peer_group(record: Record, prompt_tokens: int) -> PeerGroup:
    attributes = record.run.attributes
    shapes, step = text_in(attributes, names.INPUT_SHAPES), text_in(attributes, names.STEP_KIND)
    size: int | str = ""
    if step == DECODE:  # It is given one token, and attends to all before it.
        context = prompt_tokens + (whole_number(attributes.get(names.STEP_INDEX)) or 0)
        size = math.ceil(math.log(max(1, context / _SHORT_CONTEXT), _CONTEXT_RATIO))
    elif not shapes and record.jobs:
        size = text_in(record.jobs[0].attributes, names.INPUT_SHAPES)
    return PeerGroup(shapes, names.PROFILED in attributes, step, size)


class RunLog:
    """A model's runs, in columns. A run is an index, and only a slow one has objects of its own."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.starts = array("q")
        self.durations = array("q")
        self.trace_ids: list[int] = []  # 0 if the file had none
        self.span_ids = array("Q")
        self.parent_ids = array("Q")  # 0 if it has none
        self.request_ages = array("q")  # 0 if unknown
        self.peer_groups: list[PeerGroup] = []
        self.rules: list[str] = []  # by which an importer found each
        self.jobs: dict[int, JobTimes] = {}
        self.errors: dict[int, str] = {}
        self.lacking_jobs: set[int] = set()
        self.slow: dict[int, RunInfo] = {}
        self.job_typicals: dict[int, dict[str, int]] = {}
        self.pauses: dict[int, list[Pause]] = {}
        self.without_vitals = 0
        self._finding_runs = Counter[str]()
        self._finding_ends: dict[str, int] = {}  # the start of the last run with each
        self._finding_words: dict[str, tuple[int, str, str]] = {}
        self._cpu_times = array("q")  # -1 if unknown
        self._interned_groups: dict[PeerGroup, PeerGroup] = {}

    def __len__(self) -> int:
        return len(self.durations)

    def add(self, record: Record, jobs: JobTimes | None, prompt_tokens: int) -> None:
        run, attributes = len(self), record.run.attributes
        self.starts.append(record.start_ns + record.wall_offset_ns)
        self.durations.append(record.end_ns - record.start_ns)
        self.trace_ids.append(record.span_context.trace_id if record.has_own_ids else 0)
        self.span_ids.append(record.span_context.span_id if record.has_own_ids else 0)
        self.parent_ids.append(record.parent.span_id if record.parent else 0)
        self.request_ages.append(whole_number(attributes.get(names.REQUEST_AGE_NS)) or 0)
        group = _peer_group(record, prompt_tokens)
        self.peer_groups.append(self._interned_groups.setdefault(group, group))
        self.rules.append(sys.intern(text_in(attributes, names.RUN_RULE)))
        cpu_ns = whole_number(attributes.get(names.CPU_NS))
        self._cpu_times.append(-1 if cpu_ns is None else cpu_ns)
        self.without_vitals += cpu_ns is None
        if names.FINDINGS in attributes:
            self._add_findings(self.starts[run], record)
        if jobs is not None:
            self.jobs[run] = jobs
            self._add_job_verdicts(run, record)
        if record.dropped_jobs or attributes.get(names.JOBS_DROPPED):
            self.lacking_jobs.add(run)
        if record.run.failed:
            self.errors[run] = str(attributes.get(names.ERROR_TYPE, "error"))
        if names.SLOW_CAUSE in attributes:
            self.slow[run] = with_verdict(self.info(run), attributes)
        elif not record.owns_run_span and (run in self.job_typicals or run in self.pauses):
            self.slow[run] = replace(self.info(run), cause=UNKNOWN, explanation=_SPAN_IS_MISSING)

    def _add_findings(self, start_ns: int, record: Record) -> None:
        # Some backends give a list as the text of its JSON.
        for kind in set(re.findall(r"\w+", str(record.run.attributes[names.FINDINGS])[:1000])):
            self._finding_runs[kind] += 1
            self._finding_ends[kind] = max(start_ns, self._finding_ends.get(kind, 0))
        for event in record.run.events:
            if event.name == names.FINDING_EVENT:
                keys = names.FINDING_KIND, names.FINDING_EXPLANATION, names.FINDING_REMEDY
                kind, explanation, remedy = (text_in(event.attributes, key) for key in keys)
                words = start_ns, explanation, remedy
                self._finding_words[kind] = max(words, self._finding_words.get(kind, words))

    def findings(self) -> list[FindingRow]:
        last_ns, words = max(self.starts, default=0), self._finding_words
        return [
            FindingRow(kind, runs, self._finding_ends[kind] < last_ns, *words.get(kind, ())[1:])
            for kind, runs in sorted(
                self._finding_runs.items(), key=lambda item: (-item[1], item[0])
            )
        ]

    def _add_job_verdicts(self, run: int, record: Record) -> None:
        for index, annotations in record.annotations.items():
            job = record.jobs[index].name
            if (
                typical := whole_number(annotations.attributes.get(names.JOB_TYPICAL_NS))
            ) is not None:
                self.job_typicals.setdefault(run, {})[job] = typical
            if paused := whole_number(annotations.attributes.get(names.PAUSE_NS)):
                cause = text_in(annotations.attributes, names.PAUSE_CAUSE) or UNKNOWN
                self.pauses.setdefault(run, []).append(Pause(job, cause, paused))

    def info(self, run: int) -> RunInfo:
        trace_id, cpu_ns = self.trace_ids[run], self._cpu_times[run]
        return self.slow.get(run) or RunInfo(
            model=self.model,
            trace_id=f"{trace_id:032x}" if trace_id else "",
            span_id=f"{self.span_ids[run]:016x}" if trace_id else "",
            start_unix_ns=self.starts[run],
            duration_ns=self.durations[run],
            input_shapes=self.peer_groups[run].input_shapes,
            error=self.errors.get(run, ""),
            vitals={names.CPU_NS: cpu_ns} if cpu_ns >= 0 else {},
        )

    def cause(self, run: int) -> str:
        return self.slow[run].cause if run in self.slow else ""

    def on_device(self, run: int) -> set[str]:
        """Return the names of the run's device jobs."""
        jobs = self.jobs.get(run)
        if not jobs or not jobs.launches:
            return set()
        return {jobs.names[position] for position in jobs.launches.launchers}

    def device_times(self, run: int) -> Counter[str]:
        """Return the run's device time, by the name of the job that launched the work."""
        totals = Counter[str]()
        if (jobs := self.jobs.get(run)) and jobs.launches:
            for position, launcher in jobs.launches.launchers.items():
                totals[launcher.name] += jobs.self_times[jobs.offset + position]
        return totals

    def self_times(self, run: int) -> dict[str, int]:
        """Return self times by job name, with the time in no job. A run without jobs has none."""
        if (jobs := self.jobs.get(run)) is None:
            return {}
        times = jobs.self_times[jobs.offset : jobs.offset + len(jobs.names)]
        totals = dict(zip(jobs.names, times, strict=True))
        if len(totals) < len(times):
            totals = dict.fromkeys(totals, 0)
            for name, time in zip(jobs.names, times, strict=True):
                totals[name] += time
        totals[UNACCOUNTED] = totals.get(UNACCOUNTED, 0) + jobs.unaccounted_ns
        return totals
