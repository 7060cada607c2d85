"""Chooses the runs that a chart over time has room for."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Final

from otel_infer._offline.analysis.baseline import Baselines
from otel_infer._offline.analysis.explanation import explain_run
from otel_infer._offline.analysis.report import Timeline

_MOST_OF_A_MODEL: Final = 2000
_MOST_OF_A_REPORT: Final = 6000
_FEWEST_OF_A_MODEL: Final = 50
_MOST_ORDINARY: Final = 600
_JOBS_A_RUN: Final = 8


def make_timeline(baselines: Baselines, outliers: Sequence[int], models: int) -> Timeline:
    log = baselines.log
    room = max(_FEWEST_OF_A_MODEL, min(_MOST_OF_A_MODEL, _MOST_OF_A_REPORT // models))
    by_cause: dict[str, list[int]] = {}
    for run in sorted({*log.slow, *log.errors}, key=lambda run: (-log.durations[run], run)):
        by_cause.setdefault(log.cause(run), []).append(run)
    failed = by_cause.pop("", [])
    # The causes take turns, so that a common one cannot hide a rare one.
    judged = (run for turn in zip_longest(*by_cause.values()) for run in turn if run is not None)
    notable = list(chain(judged, outliers, failed))
    shown, standing_out = notable[:room], set(outliers)

    taken = set(notable)
    ordinary = [run for run in range(len(log)) if run not in taken]
    places = min(room - len(shown), _MOST_ORDINARY, len(ordinary))
    for place in range(places):
        stretch = ordinary[place * len(ordinary) // places : (place + 1) * len(ordinary) // places]
        shown.append(next(filter(log.jobs.__contains__, stretch), stretch[0]))

    shown.sort(key=lambda run: (log.starts[run], run))
    return Timeline(
        runs=[explain_run(baselines, run, _JOBS_A_RUN) for run in shown],
        outliers=[place for place, run in enumerate(shown) if run in standing_out],
        ordinary_left_out=len(ordinary) - places,
        others_left_out=max(0, len(notable) - room),
    )
