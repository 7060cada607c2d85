"""The stage for one call of `generate`, which labels its runs as steps and counts its tokens."""

import time
from collections.abc import Collection
from typing import Any, Final

from opentelemetry.context import Context

from otel_infer._delivery.caps import ROUTINE_SPANS
from otel_infer._delivery.route import FindRoute
from otel_infer._model import attributes as names
from otel_infer._model.shapes import Shape
from otel_infer._model.symptoms import NO_KV_CACHE
from otel_infer._run.plan import Plan
from otel_infer._run.stage import ChildOutcome, Reservation, RunRole, Stage

ENCODE: Final = "encode"
PREFILL: Final = "prefill"
DECODE: Final = "decode"
_STEPS_RESERVED: Final = 16


class GenerationSpan(Stage):
    """What the span of a call of `generate` has in common with that of an engine's request."""

    def __init__(
        self, model: str, provider: str, find_route: FindRoute, context: Context | None
    ) -> None:
        super().__init__(f"generate {model}", find_route, context, model)
        self._metric_attributes = {
            names.GEN_AI_OPERATION: "text_completion",
            names.GEN_AI_PROVIDER: provider,
            names.GEN_AI_MODEL: model,
        }
        self._initial_annotations.attributes.update(self._metric_attributes)

    def _measure_tokens(self, first_token_ns: int, tokens: int, succeeded: bool) -> None:
        """Record the time to the first token, if there was one, and that for each later one."""
        if not first_token_ns:
            return
        self.set_attribute(names.FIRST_TOKEN_NS, first_token_ns)
        if succeeded and (meters := self._route.meters) is not None:
            later_ns = self.end_ns - self.start_ns - first_token_ns
            token_ns = later_ns / (tokens - 1) if tokens > 1 else None
            meters.measure_generation(self._metric_attributes, first_token_ns, token_ns)


class Generation(GenerationSpan):
    """The span of a generation. To the stages around it, it stands for all of its runs.

    `encoders` and `decoders` are the ids of the modules, or sessions, whose runs are its steps.
    """

    def __init__(
        self,
        model: str,
        provider: str,
        find_route: FindRoute,
        context: Context | None,
        encoders: Collection[int],
        decoders: Collection[int],
    ) -> None:
        super().__init__(model, provider, find_route, context)
        self._encoders, self._decoders = encoders, decoders
        self._own_role = RunRole(is_routine=False)
        self._prefills_left: int | None = None
        self._steps = self._slow_steps = self._first_token_ns = self._steps_reserved = 0
        self._is_prefilled = self._has_checked_cache = False
        self._tokens_per_sequence = 0
        self._decoded_length: int | None = None
        self._sequences, self._context_length = 1, 0
        self.prefill_shapes: dict[str, Shape] = {}  # the inputs of the latest prefill
        self._token_counts: dict[str, int] = {}

    @property
    def is_decoding(self) -> bool:
        return self._prefills_left is not None

    def begin_decoding(self, prefills: int) -> None:
        """Label the next `prefills` runs of a decoder as prefill. It can be called again."""
        self._prefills_left = prefills

    def end_decoding(self) -> None:
        self._settle_reservations()
        self._prefills_left = None
        self._note_first_token(time.monotonic_ns())

    def _note_first_token(self, at_ns: int) -> None:
        """Note when the first token had been chosen, for which a host must wait for its device."""
        if self._is_prefilled and not self._first_token_ns:
            self._first_token_ns = at_ns - self.start_ns

    def count_input(self, sequences: int, length: int) -> None:
        self._sequences, self._context_length = sequences, length
        self._count_tokens(names.INPUT_TOKENS, sequences, length)

    def count_output(self, sequences: int, length: int) -> None:
        self._tokens_per_sequence += length
        self._count_tokens(names.OUTPUT_TOKENS, sequences, length)

    def _count_tokens(self, name: str, sequences: int, length: int) -> None:
        self._token_counts[name] = self._token_counts.get(name, 0) + sequences * length
        self.set_attribute(name, self._token_counts[name])
        if sequences > 1:  # Telling padding from tokens would take reading them.
            self.set_attribute(names.COUNTS_PADDING, True)

    def _on_open(self) -> None:
        if self._outer is not None:
            self._own_role = role = self._outer.assign_role(target=0)
            self._set_attributes(role.attributes)
            for link in role.links:
                self.span.add_link(link)

    def assign_role(self, target: int) -> RunRole:
        self._settle_reservations()
        role = self._next_role()
        if target in self._decoders and self._prefills_left is not None:
            step = PREFILL if self._prefills_left else DECODE
            self._prefills_left = max(0, self._prefills_left - 1)
        elif target in self._encoders or target in self._decoders:
            step = ENCODE  # Whisper runs the whole model first, to tell the language.
        else:
            return role
        self._label(role, step, ahead=0)
        self._steps += 1
        self._context_length += step == DECODE
        return role

    def _label(self, role: RunRole, step: str, ahead: int) -> RunRole:
        """Label the next step, or the one that comes so many decodes after it."""
        role.step = step
        role.attributes = {names.STEP_KIND: step, names.STEP_INDEX: self._steps + ahead}
        if step == DECODE:  # It is given one token, and attends to all before it.
            length = self._context_length + ahead + 1
            role.implicit_shapes = (("context", (self._sequences, length)),)
            role.can_wait = self._has_checked_cache and self._first_token_ns > 0
        return role

    def reserve_after(self, role: RunRole, model: str, target: int, plan: Plan) -> None:
        """Make the next decodes' places together, since each step leaves the caches cold."""
        if role.step == DECODE and role.can_wait:
            wanted = min(_STEPS_RESERVED, self._route.caps.reservable)
            count = self._route.take_spans(self._span_context, ROUTINE_SPANS, wanted)
            self._make_room_for_notes(count)  # The C core adds them without counting.
            roles = [self._label(RunRole(True), DECODE, at) for at in reversed(range(count))]
            offset = self.wall_offset_ns
            place = self._span, self._span_context, self.start_ns + offset, offset
            alike = target, plan, plan.of_step(DECODE), *place, model, self._noted_runs.append
            made = [Reservation(*alike, one, one.implicit_shapes) for one in roles]
            self.reservations, self._steps_reserved = made, count

    def _settle_reservations(self) -> None:
        """Count the decodes that have taken their places, and cancel the rest."""
        if self.reservations is not None:
            unused, self.reservations = len(self.reservations), None
            self._steps += self._steps_reserved - unused
            self._context_length += self._steps_reserved - unused
            self._route.give_back_spans(self._span_context, unused)

    def on_child_end(self, child: ChildOutcome) -> None:
        self._count_child(child)
        self._note_first_token(child.start_ns)
        if child.role.step == PREFILL and not (child.failed or self._prefills_left):
            self.prefill_shapes, self._is_prefilled = dict(child.role.shapes or ()), True
        elif child.role.step == DECODE and not self._has_checked_cache:
            self._check_cache(child)
        self._slow_steps += bool(child.verdict and child.role.step is not None)

    def on_child_judged(self, child: ChildOutcome, has_gained_span: bool) -> None:
        self._recount_child(child, has_gained_span)
        self._slow_steps += bool(child.verdict and child.role.step is not None)

    def _check_cache(self, step: ChildOutcome) -> None:
        """Note how many tokens the second decode was given, if that was all before it, or 0."""
        shapes = dict(step.role.shapes or ())
        name = "decoder_input_ids" if "decoder_input_ids" in shapes else "input_ids"
        length, before = (shapes.get(name) or (0,))[-1], self._decoded_length
        self._decoded_length, self._has_checked_cache = length, before is not None
        if before is not None and (judge := self._route.judge):
            # With a cache the length stays at 1, or at the few tokens that an assistant proposes.
            recomputed = length if length == before + 1 else 0
            judge.monitor(step.model).symptoms.note(NO_KV_CACHE, recomputed)

    def _on_close(self, error: BaseException | None) -> None:
        self._settle_reservations()
        attributes: dict[str, Any] = {names.STEPS: self._steps}
        if self._slow_steps:
            attributes[names.SLOW_STEPS] = self._slow_steps
        self._set_attributes(attributes)
        self._measure_tokens(self._first_token_ns, self._tokens_per_sequence, error is None)
        if self._outer is not None:
            model, role, context = str(self._model), self._own_role, self._span_context
            outcome = self.start_ns, self.end_ns, self.detailed, error is not None, self._verdict
            self._outer.on_child_end(ChildOutcome(model, role, context, *outcome))
