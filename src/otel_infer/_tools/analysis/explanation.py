"""One run: its verdict, and its jobs beside the baseline."""

import heapq
from collections.abc import Iterator

from otel_infer._model import attributes as names
from otel_infer._tools.analysis import report
from otel_infer._tools.analysis.baseline import Baselines
from otel_infer._tools.analysis.gap import Gap, whole_of
from otel_infer._tools.analysis.report import DeviceExcess, Explanation, JobExcess
from otel_infer._tools.analysis.runs import UNKNOWN, RunLog


def explain_run(baselines: Baselines, run: int, top: int | None = None) -> Explanation:
    log, gap = baselines.log, Gap(baselines, run)
    baseline = gap.baseline
    whole = whole_of(gap.gap_ns, [*gap.blamed.values(), *gap.explained.values()])

    def share(time_ns: float) -> float:
        return 0 if gap.is_noise else max(0, time_ns) / whole

    def job(name: str) -> JobExcess:
        held = gap.paused.get(name)
        return JobExcess(
            name,
            gap.times[name],
            baseline.jobs.get(name, 0) if name in gap.extras else None,
            gap.extras.get(name),
            held.total() if held else 0,
            ", ".join(held or ()),
            share(gap.blamed.get(name, 0)),
            name in gap.on_device,
        )

    def launcher(name: str, device_ns: int) -> DeviceExcess:
        if baseline.source != "runs":
            return DeviceExcess(name, device_ns, None, None)
        typical_ns = baseline.device_times.get(name, 0)
        return DeviceExcess(name, device_ns, typical_ns, device_ns - typical_ns)

    launchers = [launcher(*item) for item in log.device_times(run).most_common()]
    launchers.sort(key=lambda one: -max(0, one.extra_ns or 0))

    # First those that grew most, pauses included, and then those with no baseline, by size.
    grown = gap.extras | {
        name: gap.extras.get(name, 0) + held.total() for name, held in gap.paused.items()
    }
    most = top or len(gap.times)
    shown = heapq.nlargest(most, grown, key=grown.__getitem__)
    if len(shown) < most:
        rest = (name for name in gap.times if name not in grown)
        shown += heapq.nlargest(most - len(shown), rest, key=gap.times.__getitem__)
    return Explanation(
        run=log.info(run),
        baseline=baseline.source,
        baseline_runs=baseline.runs,
        baseline_ns=baseline.duration_ns,
        jobs=list(map(job, shown)),
        jobs_left_out=len(gap.times) - len(shown),
        shares_by_cause={cause: part for cause, ns in gap.explained.items() if (part := share(ns))},
        notes=list(_notes(log, run, gap)),
        device_by_operator=launchers[:top],
        run_rule=log.rules[run],
    )


def _notes(log: RunLog, run: int, gap: Gap) -> Iterator[str]:
    info, baseline = log.info(run), gap.baseline
    if not gap.times:
        yield "The files hold no jobs of this run."
    elif baseline.source == "none":
        yield f"There is no baseline: {report.NO_ORDINARY_RUN}, and no verdict gives one."
    elif gap.is_noise:
        yield "The run is not slower than its baseline by more than noise, so nothing is blamed."
    elif not info.cause and not info.input_shapes:
        yield report.NO_SHAPES
    if names.CPU_NS not in info.vitals:
        yield f"The run's vitals were not measured, so {report.CANNOT_TELL}."
    elif info.cause in ("", UNKNOWN) and gap.blamed and not gap.is_noise:
        yield f"Without a known cause, {report.CANNOT_TELL}."
    if gap.host_is_spared and not gap.is_noise:
        yield report.DEVICE_FIRST
    if baseline.may_be_slow and not info.cause:
        yield report.MAY_BE_SLOW
    if log.kinds[run].profiled:
        yield "A profiler slowed this run, so it is compared only with other profiled runs."
    if info.error and gap.times:
        yield "The run failed, so it may have ended before some of its jobs."
    if run in log.lacking_jobs:
        yield "It had jobs dropped. Any that the file lacks count in a parent, or in no job."
