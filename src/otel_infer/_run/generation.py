"""One call of `generate`: a stage whose runs are labelled steps."""

from collections.abc import Callable, Collection
from typing import Any, Final

from opentelemetry.context import Context

from otel_infer._delivery.route import Route
from otel_infer._model import attributes as names
from otel_infer._model.shapes import Shape
from otel_infer._run.stage import Ended, Place, Stage

ENCODE: Final = "encode"
PREFILL: Final = "prefill"
DECODE: Final = "decode"


class Generation(Stage):
    """`encoders` and `decoders` are the ids of the modules, or sessions, whose runs are its steps.

    To the stages around it, it stands for all of them.
    """

    def __init__(
        self,
        model: str,
        provider: str,
        find_route: Callable[[], Route],
        context: Context | None,
        encoders: Collection[int],
        decoders: Collection[int],
    ) -> None:
        super().__init__(f"generate {model}", find_route, context)
        self._model, self._encoders, self._decoders = model, encoders, decoders
        self._series = {
            names.GEN_AI_OPERATION: "text_completion",
            names.GEN_AI_PROVIDER: provider,
            names.GEN_AI_MODEL: model,
        }
        self._described.attributes.update(self._series)
        self._own_place = Place(is_routine=False)
        self._prefills_left: int | None = None
        self._steps = self._slow_steps = self._first_token_ns = 0
        self._slowest: Ended | None = None
        self._tokens_a_sequence = 0
        self._sequences, self._context_length = 1, 0
        self.prefill_shapes: dict[str, Shape] = {}  # of the latest one
        self._totals: dict[str, int] = {}

    @property
    def is_decoding(self) -> bool:
        return self._prefills_left is not None

    def begin_decoding(self, prefills: int) -> None:
        """The next so many runs of a decoder take in the prompt. It may happen several times."""
        self._prefills_left = prefills

    def end_decoding(self) -> None:
        self._prefills_left = None

    def count_input(self, sequences: int, length: int) -> None:
        self._sequences, self._context_length = sequences, length
        self._count(names.INPUT_TOKENS, sequences, length)

    def count_output(self, sequences: int, length: int) -> None:
        self._tokens_a_sequence += length
        self._count(names.OUTPUT_TOKENS, sequences, length)

    def _count(self, name: str, sequences: int, length: int) -> None:
        self._totals[name] = self._totals.get(name, 0) + sequences * length
        self.set_attribute(name, self._totals[name])
        if sequences > 1:  # Telling padding from tokens would take reading them.
            self.set_attribute(names.COUNTS_PADDING, True)

    def _opened(self) -> None:
        if self._outer is not None:
            self._own_place = place = self._outer.admit(0)
            self._set_attributes(place.attributes)
            for link in place.links:
                self.span.add_link(link)

    def admit(self, target: int) -> Place:
        place = self._next_place()
        if target in self._decoders and self._prefills_left is not None:
            place.step = PREFILL if self._prefills_left else DECODE
            self._prefills_left = max(0, self._prefills_left - 1)
        elif target in self._encoders or target in self._decoders:
            place.step = ENCODE  # Whisper runs the whole model first, to tell the language.
        else:
            return place
        if place.step == DECODE:  # It is given one token, and attends to all before it.
            self._context_length += 1
            place.unseen_shapes = (("context", (self._sequences, self._context_length)),)
        place.attributes = {names.STEP_KIND: place.step, names.STEP_INDEX: self._steps}
        self._steps += 1
        return place

    def hear(self, ended: Ended) -> None:
        self._note(ended)
        if ended.place.step == PREFILL and not (ended.failed or self._prefills_left):
            self.prefill_shapes = dict(ended.place.shapes or ())
            self._first_token_ns = self._first_token_ns or ended.end_ns - self.start_ns
        if ended.verdict and ended.place.step is not None:
            self._slow_steps += 1
            if self._slowest is None or ended.slowness > self._slowest.slowness:
                self._slowest = ended

    def _closing(self, error: BaseException | None) -> None:
        found: dict[str, Any] = {names.STEPS: self._steps}
        if self._first_token_ns:
            found[names.FIRST_TOKEN_NS] = self._first_token_ns
        if verdict := self._verdict():
            found[names.SLOW_STEPS] = self._slow_steps
        self._set_attributes(found | verdict)
        if error is None and self._first_token_ns and self._route.meters is not None:
            later_ns = self.end_ns - self.start_ns - self._first_token_ns
            later = self._tokens_a_sequence - 1
            each_ns = later_ns / later if later > 0 else None
            self._route.meters.measure_generation(self._series, self._first_token_ns, each_ns)
        if self._outer is not None:
            times = self.start_ns, self.end_ns
            about = self._model, self._own_place, self._span_context
            self._outer.hear(Ended(*about, *times, self.detailed, error is not None, verdict))

    def _verdict(self) -> dict[str, Any]:
        if self._slowest is None:
            return {}
        verdict, place = self._slowest.verdict, self._slowest.place
        step = f"Step {place.attributes[names.STEP_INDEX]} ({place.step})"
        return {**verdict, names.SLOW_EXPLANATION: f"{step}: {verdict[names.SLOW_EXPLANATION]}"}
