"""Recognises the spans that otel-infer makes around runs, since no importer keeps their scope."""

from collections.abc import Iterable, Mapping
from typing import Final

from otel_infer._model import attributes as names

CALLS: Final = ("pipeline", "encode", "predict")
_OF_A_MODEL: Final = (*CALLS, "preprocess", "postprocess")
_OF_A_GENERATION: Final = (names.STEPS, names.FIRST_TOKEN_NS, names.QUEUE_NS, names.SLOW_CAUSE)


def kind_by_attributes(name: str, attributes: Mapping[str, object]) -> str:
    """Return `generate`, `batch` or `batched` if the span is one of those, or else nothing."""
    verb = name.partition(" ")[0]
    if verb == "generate" and any(key in attributes for key in _OF_A_GENERATION):
        return verb
    return verb if verb in ("batch", "batched") and names.BATCH_SIZE in attributes else ""


class StageNames:
    """Recognises the stages that have no attributes, by the models that they are named after."""

    def __init__(self, models: Iterable[str], span_names: Iterable[str]) -> None:
        # The parts of a model, such as its encoder, have runs of their own.
        self._models = {name for model in models for name in (model, model.rpartition("/")[0])}
        spans = set(span_names)
        for verb, _, model in (name.partition(" ") for name in spans):
            if verb == "postprocess" and any(f"{call} {model}" in spans for call in CALLS):
                self._models.add(model)
        self._models.discard("")

    def kind(self, name: str) -> str:
        """Return the first word of a stage's name, or nothing for an application's span."""
        verb, _, model = name.partition(" ")
        return verb if verb in _OF_A_MODEL and model in self._models else ""
