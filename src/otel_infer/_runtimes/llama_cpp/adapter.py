"""Instruments a `llama_cpp.Llama`, as an engine that serves one request at a time.

A request is a call of `create_completion`, which chat goes through too, or else of `generate`. Each
call of `eval` that it makes is a step. Any other, and a call of `embed`, is a plain run.
"""

import functools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Final

import llama_cpp
from llama_cpp import Llama
from opentelemetry import context as context_api

from otel_infer._adapters import Host, Options, Run, TracedEngine, TracedModel, subclassing
from otel_infer._runtimes import versions
from otel_infer._runtimes.hooks import Args, HookStatus, Kwargs, Method, instrument_new_objects
from otel_infer._runtimes.llama_cpp import server
from otel_infer._runtimes.llama_cpp.hook import HOOK
from otel_infer._runtimes.llama_cpp.jobs import NodeJobs

_RUNTIME: Final = "llama_cpp"
_PROVIDER: Final = "llama.cpp"
Items = Generator[Any, Any, None]


def accepts(target: object) -> bool:
    return isinstance(target, Llama)


def instrument(host: Host, llama: Any, options: Options) -> None:
    options.reject_torch_options("llama.cpp's models")
    if subclassing.is_instrumented_manually(llama, options):
        return
    path = Path(llama.model_path)
    model = TracedModel(
        host,
        options.name or host.names.of_file(path, path.stem or _RUNTIME),
        _RUNTIME,
        version=options.version or versions.of_files(path),
        runtime_version=HOOK.version,
        threads=llama.n_threads if llama.n_threads > 0 else None,
        loaded=llama,
    )
    tracer = _LlamaTracer(model, HOOK.status_or_warn(host.native_hooks))
    names = "create_completion", "generate", "eval", "embed", "close"
    methods = {name: _as_method(getattr(tracer, name), getattr(Llama, name)) for name in names}
    original = subclassing.original_class(llama)
    llama.__class__ = subclassing.traced_class_at_base(original, Llama, methods, options)


def uninstrument(llama: Any) -> None:
    subclassing.restore_class(llama)


def instrument_all(host: Host) -> Callable[[], None]:
    stop_models = instrument_new_objects(host, HOOK, Llama, instrument, "a Llama")
    stop_servers = server.instrument_new_servers()

    def stop() -> None:
        stop_servers()
        stop_models()

    return stop


def _as_method(traced: Method, original: Method) -> Method:
    @functools.wraps(original)
    def method(llama: Any, /, *args: Any, **kwargs: Any) -> Any:
        return traced(llama, args, kwargs)

    return method


class _Request:
    """One completion. The engine hears of it at its first step, when its length is known."""

    def __init__(self) -> None:
        self.context, self.arrived_ns = context_api.get_current(), server.take_arrival_ns()
        self.is_added = self.has_ended = False
        self.output_tokens = 0


class _LlamaTracer:
    """Does the work of one `Llama`'s traced methods. It does not keep that alive."""

    def __init__(self, model: TracedModel, status: HookStatus) -> None:
        self._model, self._hook = model, status.module
        self._timer = self._hook and self._hook.new_timer()
        self._jobs: Kwargs = {"jobs": NodeJobs(self._hook), "why_no_jobs": HOOK.why_no_jobs(status)}
        self._engine = TracedEngine(model, _PROVIDER, **self._jobs)
        self._may_use_gpu = llama_cpp.llama_supports_gpu_offload()
        self._latest: _Request | None = None
        self._running: _Request | None = None  # None while a stream waits for its reader

    def create_completion(self, llama: Any, args: Args, kwargs: Kwargs) -> Any:
        request = _Request()
        result = self._work_on(request, Llama.create_completion, llama, *args, **kwargs)
        if isinstance(result, Generator):
            return self._stream(request, result)
        self._end(request, _finish_reason(result))
        return result

    def generate(self, llama: Any, args: Args, kwargs: Kwargs) -> Items:
        request = self._running or _Request()
        tokens = self._count(request, Llama.generate(llama, *args, **kwargs))
        return tokens if self._running else self._stream(request, tokens, is_endless=True)

    def eval(self, llama: Any, args: Args, kwargs: Kwargs) -> Any:
        request = self._running
        if request is None or request.has_ended:
            return self._run_alone(Llama.eval, llama, args, kwargs, _token_shapes)
        count, cached, admitted = len(args[0] if args else kwargs["tokens"]), llama.n_tokens, {}
        if not request.is_added:
            self._add(request, cached + count)
            admitted[request] = cached, cached + count
        with self._engine.step({request: count}, cached, admitted=admitted) as step:
            return self._compute(step.run, Llama.eval, llama, args, kwargs)

    def embed(self, llama: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._run_alone(Llama.embed, llama, args, kwargs, _text_shapes)

    def close(self, llama: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._timer is not None:  # A signal's handler may close it in the middle of a step.
            self._hook.detach(self._timer)
        if self._latest is not None:
            self._end(self._latest, "abort")
        return Llama.close(llama, *args, **kwargs)

    def _run_alone(
        self, method: Method, llama: Any, args: Args, kwargs: Kwargs, read_shapes: Method
    ) -> Any:
        with self._model.native_call(lambda: read_shapes(*args, **kwargs), **self._jobs) as call:
            return self._compute(call.run, method, llama, args, kwargs)

    def _compute(
        self, run: Run | None, method: Method, llama: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """Call a method that runs graphs, and wait until they have ended."""
        context, args = llama.ctx, (llama, *args)
        if run is not None and context and (buffer := run.buffer):
            call = run.detailed, run.discard_jobs, method, args, kwargs
            result = self._hook.call(self._timer, context, buffer, *call)
        else:
            result = method(*args, **kwargs)
        if self._may_use_gpu and llama.ctx:
            llama_cpp.llama_synchronize(context)  # as sampling is about to
        return result

    def _work_on(self, request: _Request, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose steps are the request's, and whose failure is too."""
        outer = self._running
        try:
            self._running = request
            return function(*args, **kwargs)
        except StopIteration:
            raise
        except BaseException as error:
            self._end(request, "error", error)
            raise
        finally:
            self._running = outer

    def _stream(self, request: _Request, items: Items, is_endless: bool = False) -> Items:
        """Yield a request's chunks or tokens. Stopping early is the usual end of `generate`."""
        sent, reason = None, "stop" if is_endless else "abort"
        try:
            while True:
                item = self._work_on(request, items.send, sent)
                # Its reader may never ask for another.
                if not is_endless and (finished := _finish_reason(item)):
                    self._end(request, finished)
                sent = yield item
        except StopIteration:
            reason = "stop"
        finally:
            self._end(request, reason)
            items.close()

    @staticmethod
    def _count(request: _Request, tokens: Items) -> Items:
        sent = None
        try:
            while True:
                token = tokens.send(sent)
                request.output_tokens += 1
                sent = yield token
        except StopIteration:
            return

    def _add(self, request: _Request, prompt_tokens: int) -> None:
        # The context holds one sequence, so a stream that was left open cannot go on.
        if prompt_tokens and self._latest is not None:
            self._end(self._latest, "abort")
        request.is_added = True
        self._latest = request if prompt_tokens else self._latest
        self._engine.add_request(
            request, prompt_tokens, context=request.context, arrived_ns=request.arrived_ns
        )

    def _end(self, request: _Request, reason: str, error: BaseException | None = None) -> None:
        if not request.has_ended:
            if not request.is_added:
                self._add(request, 0)
            request.has_ended = True
            self._engine.end_request(request, request.output_tokens, reason, error)
        if self._latest is request:
            self._latest = None


def _finish_reason(item: Any) -> str:
    choices = item.get("choices") if isinstance(item, dict) else None
    return (choices and choices[0].get("finish_reason")) or ""


def _token_shapes(tokens: Any) -> Any:
    return (("tokens", (len(tokens),)),)


def _text_shapes(input: Any, *_: Any, **__: Any) -> Any:
    """Size texts by their characters, since `embed` makes their tokens itself."""
    texts = input if isinstance(input, list | tuple) else [input]
    return (("characters", (sum(map(len, texts)),)),)
