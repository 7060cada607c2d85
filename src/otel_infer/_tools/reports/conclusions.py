"""Says in a few lines what a model's report comes to."""

from typing import Final

from otel_infer._tools.analysis.results import ModelReport
from otel_infer._tools.reports import tables
from otel_infer._tools.reports.blocks import Section

_BRIEF_ROWS: Final = 3
_BRIEF_TITLES: Final = ("Findings", "Slow runs, by cause", "By operator type", "Slowest")


def brief_section(model: ModelReport, top: int) -> Section:
    whole = tables.report_section(model, min(top, _BRIEF_ROWS))
    blocks = [block for block in whole.blocks if block.title.startswith(_BRIEF_TITLES)]
    return Section(whole.heading, whole.summary, blocks)
