"""A report of a file that has only totals for each layer."""

from otel_infer._offline.analysis.report import Frame, LayerRow, ModelReport, Totals
from otel_infer._offline.importers.totals import LayerTotals


def totals_report(name: str, found: LayerTotals) -> ModelReport:
    whole = sum(layer.mean_ns for layer in found.layers)
    layers = [
        LayerRow(
            layer.name,
            1,
            layer.mean_ns,
            layer.mean_ns / whole,
            layer.operation_type,
            layer.implementation,
            layer.total_ns,
            layer.median_ns,
        )
        for layer in found.layers
    ]
    by_type: dict[str, list[float]] = {}
    for layer in found.layers:
        if layer.operation_type:
            by_type.setdefault(layer.operation_type, []).append(layer.mean_ns)
    types = [LayerRow(kind, len(ns), sum(ns), sum(ns) / whole) for kind, ns in by_type.items()]
    for rows in (layers, types):
        rows.sort(key=lambda row: (-row.mean_ns, row.name))
    notes = [
        f"{found.tool} writes only totals for each layer, so there are no runs, percentiles or "
        "timeline. The layers' sum is not the latency of an inference."
    ]
    if found.requests > 1:
        notes.append(f"Times are the mean of the counters of {found.requests} requests.")
    return ModelReport(
        name=name,
        runs=None,
        loads=None,
        unaccounted=None,
        failures={},
        backends=[],
        operation_types=[],
        jobs=[],
        events=[],
        slow_runs=None,
        run_durations_ns=[],
        flame=Frame(name),
        totals=Totals(found.tool, found.iterations, whole, layers, types, notes),
    )
