"""Reports the requests and the steps of transformers' continuous batching to a `TracedEngine`."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import wrapt

from otel_infer._adapters import Step, TracedEngine
from otel_infer._runtimes.huggingface import compat, patching
from otel_infer._runtimes.huggingface.patching import Args, Call, Kwargs, TracedObject
from otel_infer._runtimes.huggingface.stages import PROVIDER
from otel_infer._util.interrupts import new_lock
from otel_infer._util.log import logger, warn

_REASONS: Final = ("stop", "length", "abort", "error")  # A request has the last of its sequences'.
_WHY_NO_JOBS: Final = "with asynchronous batching, a step is launched before its time begins"

_tracers: Final[weakref.WeakKeyDictionary[Any, "_Tracer"]] = weakref.WeakKeyDictionary()
_lock: Final = new_lock()


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except Exception:
        warn("continuous batching could not be traced", traceback=True)


@functools.cache
def patch_managers() -> None:
    """Have each manager of a traced model traced from its next use, once transformers has any."""
    wrapt.register_post_import_hook(_patch_manager, compat.PACKAGE)


def _patch_manager(package: Any) -> None:
    manager = getattr(package, compat.MANAGER, None)
    for method in compat.FIRST_USES:
        if hasattr(manager, method):
            wrapt.wrap_function_wrapper(manager, method, _trace_and_call)


def _trace_and_call(method: Call, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    with _guarded(), _lock:
        traced = patching.find_or_instrument(manager.model)
        if traced is not None and not compat.is_recognised():
            _warn_of_version()
        elif traced is not None and manager not in _tracers:
            _tracers[manager] = _Tracer(manager, traced)
    return method(*args, **kwargs)


@functools.cache
def _warn_of_version() -> None:
    logger.warning(
        "otel-infer does not recognise the continuous batching of transformers %s, so its requests"
        " are not traced, and each of its steps is an ordinary run",
        sys.modules["transformers"].__version__,
    )


@dataclass(slots=True)
class _Request:
    id: str
    prompt_tokens: int
    max_new_tokens: int | None
    sequences: int
    is_running: bool = False
    # These are of the sequences that have ended.
    ended: int = 0
    output_tokens: int = 0
    reason: str = _REASONS[0]
    error: BaseException | None = None

    def end_sequence(self, written: int, reason: str, error: BaseException | None) -> None:
        reason = reason or ("length" if written == self.max_new_tokens else "stop")
        self.reason, self.error = max(self.reason, reason, key=_REASONS.index), self.error or error
        self.ended += 1
        self.output_tokens += written


class _Tracer:
    """Traces one manager. It keeps none of the manager's parts alive, since they hold the cache.

    Its wrappers are named by the words in `compat`. All but `_submit` and `_stop` are called on
    the engine's thread.
    """

    def __init__(self, manager: Any, traced: TracedObject) -> None:
        from otel_infer._runtimes.torch import steps  # It imports PyTorch.

        self._steps, self._model = steps, weakref.ref(manager.model)
        self._is_pipelined = compat.is_pipelined(manager)
        self._requests: dict[str, _Request] = {}  # by the id of each sequence that has not ended
        self._preempted: list[str] = []
        self._launched: list[Step] = []
        self._start_engine(traced)
        self._wrap(compat.parts_of_manager(manager))
        compat.wrap_submission(manager, self._submit)

    def _start_engine(self, traced: TracedObject) -> None:
        model = self._steps.traced_model(traced.host, traced.name, self._model(), traced.version)
        why = _WHY_NO_JOBS if self._is_pipelined else None
        self._engine = TracedEngine(model, PROVIDER, why_no_jobs=why, is_remote=self._is_pipelined)
        self._traced = traced

    def _wrap(self, parts: dict[str, Any]) -> None:
        for part, target in parts.items():
            traced = TracedObject(target, self._traced.host, self._traced.name, automatic=False)
            for method, verb in compat.methods_of(part):
                traced.wrap(method, getattr(self, f"_{verb}"))

    # Requests.

    def _submit(self, put: Call, state: Any, *args: Any, **kwargs: Any) -> None:
        ids: list[str] = []
        with _guarded():
            if (traced := patching.find(self._model())) is not None:
                ids = self._add_request(traced, compat.submission(state))
        try:
            put(state, *args, **kwargs)
        except BaseException as error:  # The queue has stayed full.
            self._end_sequences(((id, 0) for id in ids), "error", error)
            raise

    def _add_request(self, traced: TracedObject, submission: compat.Submission) -> list[str]:
        ids, prompt_tokens, max_new_tokens = submission
        with _lock:
            if traced is not self._traced and not self._requests:  # It was instrumented again.
                self._start_engine(traced)
            request = _Request(ids[0], prompt_tokens, max_new_tokens, len(ids))
            self._requests.update(dict.fromkeys(ids, request))
        self._engine.add_request(request.id, prompt_tokens)
        return ids

    def _end_sequences(
        self, ended: Iterable[tuple[str, int]], reason: str = "", error: BaseException | None = None
    ) -> None:
        """End sequences that wrote so many tokens, and each request that then has none left."""
        with _guarded():
            for id, written in ended:
                engine = self._engine  # It may be replaced once there are no requests.
                if (request := self._requests.pop(id, None)) is None:
                    continue
                request.end_sequence(written, reason, error)
                if request.ended == request.sequences:
                    outcome = request.output_tokens, request.reason, request.error
                    engine.end_request(request.id, *outcome, sequences=request.sequences)

    def _written(self, states: Iterable[Any]) -> Iterator[tuple[str, int]]:
        """Yield what each sequence has written, and nothing for those yet to be forked from it."""
        for state in states:
            id, *unforked = compat.submission(state).ids
            if request := self._requests.get(id):
                yield id, compat.length_of(state) - request.prompt_tokens
                yield from ((child, 0) for child in unforked)

    # A span ends before its result is delivered, so that it is there when the caller has that.
    def _deliver(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        with _guarded():
            self._end_sequences(compat.finished(args[1]))
        return method(*args, **kwargs)

    def _fail(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        with _guarded():
            self._end_sequences(self._written(args[1:2]), "error", args[2])
        return method(*args, **kwargs)

    def _cancel(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        if states := method(*args, **kwargs):
            self._end_sequences(self._written(states), "abort")
        return states

    def _enqueue(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        """Note a preemption, which is how a running request comes to wait again."""
        with _guarded():
            request = self._requests.get(id := compat.id_of(args[1]))
            if request is not None and request.is_running and id == request.id:
                request.is_running = False
                self._preempted.append(id)
        return method(*args, **kwargs)

    def _stop(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        output = method(*args, **kwargs)
        if not args[0].is_running():  # It may never have been started.
            self._abandon_all()
        return output

    def _exit(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            self._abandon_all()  # A hard stop drops the newest requests without failing them.

    def _abandon_all(self) -> None:
        self._abandon_steps()
        self._end_sequences([(id, 0) for id in self._requests.copy()], "abort")

    # Steps.

    def _set_up(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        """Leave alone the calls on made-up inputs, which size the cache and capture graphs."""
        return self._steps.call_untraced(functools.partial(method, *args, **kwargs))

    def _make_processor(
        self, traced: TracedObject, method: Call, args: Args, kwargs: Kwargs
    ) -> Any:
        processor = self._set_up(traced, method, args, kwargs)
        with _guarded():
            self._wrap(compat.parts_of_processor(processor))
        return processor

    def _step(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        manager, call, make_step = args[0], functools.partial(method, *args, **kwargs), None
        with _guarded():
            if self._requests and compat.can_step(manager):
                wait = not compat.waits_in_step(manager)
                make_step = self._describe_step(manager)
        if make_step is None:
            return self._steps.call_untraced(call)
        if not self._is_pipelined:
            return self._steps.call_as_step(manager.model, make_step, call, wait)
        self._launched.append(step := make_step())
        step.begin()
        try:
            return self._steps.call_untraced(call)
        except BaseException as error:
            self._abandon_steps(error)
            raise

    def _describe_step(self, manager: Any) -> Callable[..., Step]:
        tokens: dict[str, int] = {}
        admitted, context_tokens = {}, 0
        for id, cached, count, left in compat.batch_of(manager):
            context_tokens += cached
            if (request := self._requests.get(id)) is not None:
                if id == request.id and not request.is_running:
                    request.is_running, admitted[id] = True, (cached, cached + count + left)
                id = request.id
            if count:
                tokens[id] = tokens.get(id, 0) + count
        preempted, self._preempted = self._preempted, []
        return functools.partial(
            self._engine.step, tokens, context_tokens, admitted=admitted, preempted=preempted
        )

    def _collect(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        """End the step whose results have just come, which is the one before the latest."""
        try:
            output = method(*args, **kwargs)
        except BaseException as error:
            self._abandon_steps(error)
            raise
        if len(self._launched) > 1:
            self._launched.pop(0).end()
        return output

    def _schedule(self, _: TracedObject, method: Call, args: Args, kwargs: Kwargs) -> Any:
        if not (has_batch := method(*args, **kwargs)):
            self._abandon_steps()  # The latest is not collected until another request comes.
        return has_batch

    def _abandon_steps(self, error: BaseException | None = None) -> None:
        launched, self._launched = self._launched, []
        for step in launched:
            if step.run is not None:
                step.run.mark_end_unknown()
            step.end(error)
