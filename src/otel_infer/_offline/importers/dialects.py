"""Tells which program wrote a Chrome trace, and has its importer find the runs."""

from typing import NamedTuple

from otel_infer._offline.importers import chrome, onert_trace, other_trace, own_trace, torch_trace
from otel_infer._offline.importers.source import Source
from otel_infer._offline.importers.tree import Tree


class Asked(NamedTuple):
    """What the user has said of a file."""

    model: str  # or else the file's name
    model_was_given: bool
    run: str | None  # the name of the slices or spans that are runs


def to_trees(reader: chrome.ChromeReader, asked: Asked, source: Source) -> list[Tree]:
    slices = reader.slices()
    for what, count in reader.skipped.items():
        source.warn(f"left out {what}: {count}")
    if not slices:
        return []
    if (about := reader.about("otel_infer")) is not None:
        return own_trace.to_trees(reader, slices, about)
    if torch_trace.recognises(slices):
        return torch_trace.to_trees(slices, asked.model)
    if onert_trace.recognises(slices):
        return onert_trace.to_trees(slices, asked.model, source.warn)
    return other_trace.to_trees(slices, asked.model, asked.model_was_given, source.cut_off)
