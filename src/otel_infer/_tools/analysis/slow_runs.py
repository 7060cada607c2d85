"""Sums up a model's slow runs: by their verdicts' causes, and by where their extra time went."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from otel_infer._tools.analysis import results
from otel_infer._tools.analysis.baseline import BaselineFinder, Gap, share_denominator
from otel_infer._tools.analysis.results import Cause, CauseGroup, RunInfo, SlowRuns
from otel_infer._tools.analysis.run_log import FIRST_RUN, UNKNOWN, RunLog
from otel_infer._util.text import counted

_MIN_RUNS: Final = 3
_MAX_TRACE_IDS: Final = 5


def by_cause(verdicts: Iterable[RunInfo]) -> list[CauseGroup]:
    runs: dict[str, list[RunInfo]] = {}
    for info in sorted(verdicts, key=lambda info: -info.duration_ns):
        runs.setdefault(info.cause, []).append(info)
    groups = []
    for cause, infos in runs.items():
        known = [info.excess_ns for info in infos if info.excess_ns is not None]
        groups.append(CauseGroup(cause, sum(known) if len(known) == len(infos) else None, infos))
    return sorted(groups, key=lambda group: (group.cause == FIRST_RUN, -(group.excess_ns or 0)))


def notes_on(log: RunLog, slow: SlowRuns | None) -> Iterator[str]:
    """Yield the caveats for a model's report."""
    if log.without_vitals:
        count = f"{log.without_vitals} of {len(log)} runs"
        which = "These runs" if log.without_vitals == len(log) else count
        yield f"{which} have no vitals, so {results.CANNOT_TELL}."
    if not log.slow and log.without_vitals < len(log):
        yield "No run was judged slow. Of a model's first 16 runs, only a far slower one is."
    if 2 * sum(info.cause != FIRST_RUN for info in log.slow.values()) > len(log):
        yield "Most of these runs are slow ones, so the figures are not the model's ordinary ones."
    if slow is None and log.jobs.keys() - log.errors.keys():
        yield (
            "There is no baseline, so no job is blamed. "
            "That takes ordinary runs with jobs at the slow runs' input shapes."
        )


def why_slow(baselines: BaselineFinder, outliers: Sequence[int]) -> SlowRuns | None:
    """Choose the slow runs that have a baseline, and pool their gaps."""
    log = baselines.log
    detailed = [run for run in log.jobs if run not in log.errors]
    others = [run for run in detailed if log.cause(run) != FIRST_RUN]
    judged = [run for run in others if run in log.slow]
    if not judged and len(detailed) < _MIN_RUNS:
        return None
    limit = math.ceil(len(detailed) / 20)
    slowest = heapq.nlargest(limit, others, key=log.durations.__getitem__)
    # A run without a verdict may hide a pause, so beside verdicts it counts only if it is worse.
    min_excess_ns = max((log.slow[run].excess_ns or 0 for run in judged), default=0)
    unjudged = [r for r in outliers if r in log.jobs and baselines.excess_ns(r) >= min_excess_ns]
    chosen = [*judged, *unjudged[:limit]] or slowest
    no_baseline = {run for run in {*chosen, *slowest} if baselines.of(run).duration_ns is None}
    runs = sorted(set(chosen) - no_baseline, key=lambda run: (-log.durations[run], run))
    slow = {*outliers, *(run for run in log.slow if log.cause(run) != FIRST_RUN)}
    not_detailed = slow.difference(detailed)
    left_out = {
        "for want of a baseline": no_baseline,
        "as slow but failed or without jobs": not_detailed,
        "as less slow, and without a verdict": slow - not_detailed - no_baseline - set(runs),
    }
    notes = [f"Left out {why}: {counted(len(group))}." for why, group in left_out.items() if group]
    return _pool_gaps(baselines, runs, notes) if runs else None


def _pool_gaps(baselines: BaselineFinder, runs: Sequence[int], left_out: list[str]) -> SlowRuns:
    log, count = baselines.log, len(runs)
    blamed: dict[str, float] = {}
    explained: dict[str, float] = {}
    typical: dict[str, float] = {}
    known, sources = Counter[str](), Counter[str]()
    gap_ns, is_noise, may_be_slow = 0.0, True, False
    on_device, host_is_discounted = set[str](), False
    for run in runs:
        gap = Gap(baselines, run)
        gap_ns += gap.gap_ns
        is_noise &= gap.is_noise
        on_device |= gap.on_device
        host_is_discounted |= gap.host_is_discounted
        may_be_slow |= gap.baseline.may_be_slow and run not in log.slow
        sources[gap.baseline.source] += 1
        jobs = {job: gap.baseline.jobs.get(job, 0) for job in gap.blamed}
        known.update(jobs.keys())
        for sums, times in ((blamed, gap.blamed), (explained, gap.explained), (typical, jobs)):
            for name, time in times.items():
                sums[name] = sums.get(name, 0) + time
    whole = share_denominator(gap_ns, [*blamed.values(), *explained.values()])

    def cause(name: str, typical_ns: float, extra_ns: float, verdict: str = "") -> Cause:
        share = 0 if is_noise else max(0, extra_ns) / whole
        mean_ns = typical_ns + extra_ns / count
        return Cause(name, mean_ns, typical_ns, share, verdict, name in on_device)

    causes = [cause(job, typical[job] / known[job], time) for job, time in blamed.items()]
    causes += [cause(f"({name})", 0, time, name) for name, time in explained.items()]
    causes.sort(key=lambda row: (-row.share_of_gap, row.name))

    unjudged = [run for run in runs if run not in log.slow]
    causeless = sum(log.cause(run) in ("", UNKNOWN) for run in runs)
    # A model's own note covers files that have no vitals at all.
    unproven = not is_noise and causeless and log.without_vitals < len(log)
    lacking_jobs = len(log.lacking_jobs.intersection(runs))
    notes = {
        "That gap is within the runs' ordinary spread, so nothing is blamed.": is_noise,
        f"For {counted(sources['verdict'])} the baseline is the one in the verdict, since "
        f"{results.NO_ORDINARY_RUN}.": sources["verdict"],
        "Time that a verdict explains is under its cause, and is not blamed on a job.": explained,
        f"In {counted(causeless)} of no known cause, {results.CANNOT_TELL}.": unproven,
        results.NO_SHAPES: not is_noise
        and any(not log.peer_groups[r].input_shapes for r in unjudged),
        results.DEVICE_FIRST: host_is_discounted and not is_noise,
        results.MAY_BE_SLOW: may_be_slow,
        f"Some jobs of {counted(lacking_jobs)} are not in the files.": lacking_jobs,
    }
    slow_ns = sum(log.durations[run] for run in runs) / count
    ids = [f"{log.trace_ids[run]:032x}" for run in runs[:_MAX_TRACE_IDS] if log.trace_ids[run]]
    applicable = [note for note, applies in notes.items() if applies] + left_out
    return SlowRuns(count, slow_ns, slow_ns - gap_ns / count, causes, ids, is_noise, applicable)
