"""The end of `profile`: the few changes that are worth making, each with its evidence."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from otel_infer._tools.analysis.results import ModelReport
from otel_infer._tools.profiling.contention import Contention
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._tools.reports.blocks import (
    Cell,
    Listing,
    NumberCell,
    Prose,
    Section,
    Table,
    time_cell,
)
from otel_infer._tools.reports.conclusions import heaviest
from otel_infer._tools.tuning import variants
from otel_infer._tools.tuning.results import MIN_NOISE, MIN_ROUNDS, ROUNDING, Outcome, Tuning
from otel_infer._util.text import counted, duration
from otel_infer._verdict.findings import Finding

_MAX_VARIANTS: Final = 3
_MIN_GAIN_FROM_BATCHING: Final = 1.25


class Advice(NamedTuple):
    change: str
    evidence: str
    code: Sequence[str] = ()


def from_findings(findings: Iterable[Finding]) -> Iterator[Advice]:
    """Give one piece of advice for each kind, which a sweep may have found at every size."""
    for finding in {finding.kind: finding for finding in findings}.values():
        yield Advice(f"Mend the finding {finding.kind}", f"{finding.explanation} {finding.remedy}")


def _is_faster(one: Sequence[float], other: Sequence[float], factor: float = 1 + MIN_NOISE) -> bool:
    """Say whether most of one's times are shorter than most of the other's, by that factor."""
    if min(len(one), len(other)) < MIN_ROUNDS:
        return False
    return statistics.quantiles(one)[-1] * factor < statistics.quantiles(other)[0]


def from_thread_sweep(
    times: Mapping[int, Sequence[int]], runtime: str, options: LoadOptions
) -> Iterator[Advice]:
    """Advise the fewest threads that no other number beats, if they beat some other number."""
    best = min(n for n in times if not any(_is_faster(one, times[n]) for one in times.values()))
    medians = {count: statistics.median(runs) for count, runs in times.items()}
    if beaten := [count for count in times if _is_faster(times[best], times[count])]:
        others = " and ".join(f"{duration(medians[count])} with {count}" for count in beaten)
        base = variants.Variant.given(runtime, options)
        yield Advice(
            f"Use {counted(best, 'thread')}",
            f"A run takes {duration(medians[best])}, against {others}.",
            variants.code(replace(base, threads=best), base, options, {}),
        )


def from_batch_sweep(times: Mapping[int, Sequence[int]]) -> Iterator[Advice]:
    """Advise the batch that costs least for each item, if the smallest costs clearly more."""
    each = {size: [ns / size for ns in runs] for size, runs in times.items() if size}
    medians = {size: statistics.median(runs) for size, runs in each.items()}
    if not each:
        return
    best, smallest = min(medians, key=medians.__getitem__), min(medians)
    if _is_faster(each[best], each[smallest], _MIN_GAIN_FROM_BATCHING):
        yield Advice(
            f"For throughput, make batches of {best}",
            f"An item takes {duration(medians[best])}, against {duration(medians[smallest])} in a"
            f" batch of {smallest}. Each waits {duration(medians[best] * best)} for its batch.",
        )


def _difference_text(difference: float) -> str:
    if difference == math.inf:
        return "cannot compare"
    if difference <= ROUNDING:
        return f"{difference:.0e}" if difference else "identical"
    return f"{100 * difference:.3g}%" if difference >= 0.1 else f"{100 * difference:.2g}%"


def from_tuning(tuning: Tuning) -> Iterator[Advice]:
    """Advise the fastest variants, and always the fastest of those that keep the outputs."""
    chosen: list[Outcome] = []
    for outcome in tuning.worth_making():
        # A slower one is of use only if it is more exact, or needs no change of runtime.
        if all(
            outcome.variant.runtime != one.variant.runtime
            or one.difference > max(ROUNDING, 2 * outcome.difference)
            for one in chosen
        ):
            chosen.append(outcome)
    exact = [outcome for outcome in chosen if outcome.difference <= ROUNDING][:1]
    others = [outcome for outcome in chosen if outcome not in exact][: _MAX_VARIANTS - len(exact)]
    for outcome in sorted([*others, *exact], key=chosen.index):
        outputs = "The outputs stay the same."
        if outcome.difference == math.inf:
            outputs = "The outputs could not be compared, so check them on your data."
        elif outcome.difference > ROUNDING:
            by = _difference_text(outcome.difference)
            outputs = f"The outputs differ by {by}, so check the accuracy on your data."
        yield Advice(
            f"{outcome.title}: {outcome.speedup:.2f}× as fast",
            f"{duration(outcome.run_ns)} against {duration(outcome.given_ns)}. {outputs}",
            outcome.code,
        )


def _variant_row(outcome: Outcome, verdict: str) -> list[Cell]:
    low, high = outcome.interval
    return [
        outcome.title,
        time_cell(outcome.run_ns),
        time_cell(outcome.cpu_ns),
        NumberCell(outcome.speedup, f"{outcome.speedup:.2f}×"),
        f"{low:.2f} to {high:.2f}",
        verdict,
        _difference_text(outcome.difference),
    ]


def tuning_section(tuning: Tuning, with_code: bool) -> Section:
    """Lay out every variant that was tried."""
    measured = [outcome for outcome in tuning.outcomes if not outcome.problem]
    measured.sort(key=lambda outcome: -outcome.speedup)
    rows = [_variant_row(outcome, tuning.verdict(outcome)) for outcome in measured]
    notes = [f"{one.title} failed: {one.problem}" for one in tuning.outcomes if one.problem]
    if tuning.untried:
        why = "" if tuning.problem else " in the time (see --time-limit)"
        notes.append(f"Not tried{why}: {'; '.join(tuning.untried)}.")
    summary = "nothing was measured"
    if control := tuning.control:
        rows.append(_variant_row(control, "the noise"))
        rows[-1][0] = ", ".join(filter(None, ("as given", tuning.precision)))
        summary = f"each variant against the model as given, with a noise of {tuning.noise - 1:.0%}"
    if tuning.problem:
        notes.append(f"Tuning stopped at the model as given: {tuning.problem}")
    columns = ("variant", "median", "CPU time", "speed-up", "range", "verdict", "outputs differ")
    blocks: list[Table | Listing] = [Table("Variants", columns, rows, list(map(Prose, notes)))]
    if with_code and measured:
        blocks.append(Listing("The code of each", [(one.title, one.code) for one in measured]))
    return Section("Tuning", summary, blocks)


def _where_the_time_goes(models: Sequence[ModelReport]) -> str:
    if len(models) != 1 or not (runs := models[0].runs):
        return ""
    sentence = f"A run takes {duration(runs.p50_ns)}"
    if (generations := models[0].generations) and generations.steps:
        steps = (f"a {step.name} takes {duration(step.p50_ns)}" for step in generations.steps)
        sentence = f"A{', '.join(steps)[1:]}"
    if most := heaviest(models[0]):
        sentence += f", and {most.share:.0%} of the time goes in {most.in_words}"
    return f"{sentence}."


def conclusion(
    models: Sequence[ModelReport],
    advice: Sequence[Advice],
    tuning: Tuning | None,
    contention: Contention | None,
    is_tunable: bool,
    for_page: bool = False,
) -> Section:
    """Sum a profile up. A page opens with the summary, beside its own words on where time goes."""
    summary, notes, blocks = _where_the_time_goes(models), [], list[Table | Listing]()
    if for_page:
        summary = f"{advice[0].change}. {advice[0].evidence}" if advice else ""
    if contention:
        summary = "The machine is busy, so these times are too long."
        evidence = Prose(f"{contention.describe()} Measure again when it is quiet.")
        blocks.append(Table("Other work on the machine", (), (), [evidence]))
    if tuning is None and not is_tunable:
        notes.append("`profile --sweep threads=1,2,4` times other numbers of threads.")
    elif tuning is None:
        notes.append("`profile --tune` times other threads, int8 and other runtimes.")
    elif not tuning.faster():
        was_measured = any(not outcome.problem for outcome in tuning.outcomes)
        notes.append(
            "No variant both beat the noise and gave usable outputs."
            if was_measured
            else "No variant could be measured."
        )
    lists = [
        (f"{number}. {one.change}", [Prose(one.evidence), *one.code])
        for number, one in enumerate(advice, 1)
    ]
    blocks.append(Listing("What to change", lists, list(map(Prose, notes))))
    return Section("Conclusion", summary, blocks)
