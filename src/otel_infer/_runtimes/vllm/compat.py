"""vLLM's private names: the methods that are wrapped, and how to read what passes through them.

Only counts and ids are read, never a prompt or a token.
"""

import importlib
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple


class Class(NamedTuple):
    """One of vLLM's classes, and those of its members that are used."""

    module: str
    name: str
    members: tuple[str, ...] = ()

    def load(self) -> Any:
        """Import the class. Raise LookupError if it, or one of the members, is gone."""
        try:
            cls = getattr(importlib.import_module(self.module), self.name)
        except (ImportError, AttributeError) as error:
            raise LookupError(f"{self.name} cannot be imported: {error}") from error
        assigned = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())
        known = {*dir(cls), *getattr(cls, "__annotations__", ()), *assigned}
        if missing := [member for member in self.members if member not in known]:
            raise LookupError(f"{self.name} has no {', '.join(missing)}")
        return cls


# In the order in which a request meets them.
SCHEDULER_METHODS: Final = ("add_request", "schedule", "update_from_output", "_free_request")
STEP_METHODS: Final = ("step", "step_with_batch_queue")

SCHEDULER: Final = Class("vllm.v1.core.sched.scheduler", "Scheduler", SCHEDULER_METHODS)
CORE: Final = Class("vllm.v1.engine.core", "EngineCore", (*STEP_METHODS, "shutdown"))
WORKER: Final = Class("vllm.v1.worker.worker_base", "WorkerBase")
ASYNC_ENGINE: Final = Class("vllm.v1.engine.async_llm", "AsyncLLM", ("add_request",))
INPUTS: Final = Class("vllm.v1.engine.input_processor", "InputProcessor", ("assign_request_id",))
# The function that says how long the engine's process has between SIGTERM and SIGKILL.
GRACE: Final = "vllm.v1.engine.utils", "get_engine_process_shutdown_timeout"
HEADERS: Final = "trace_headers"  # an argument of `add_request`, and an attribute of a request

_OUTPUT: Final = "vllm.v1.core.sched.output"
_READ: Final = (
    Class(_OUTPUT, "SchedulerOutput", ("num_scheduled_tokens", "preempted_req_ids")),
    Class(_OUTPUT, "SchedulerOutput", ("scheduled_new_reqs", "scheduled_cached_reqs")),
    Class(_OUTPUT, "NewRequestData", ("req_id", "num_computed_tokens")),
    Class(_OUTPUT, "CachedRequestData", ("req_ids", "resumed_req_ids", "num_computed_tokens")),
    Class("vllm.v1.request", "Request", ("request_id", "arrival_time", "resumable", HEADERS)),
    Class("vllm.v1.request", "Request", ("num_tokens", "num_prompt_tokens", "num_output_tokens")),
    Class("vllm.v1.request", "Request", ("get_finished_reason", "sampling_params")),
)


def check() -> None:
    """Raise LookupError unless this version's scheduler has all that is wrapped or read."""
    for cls in (SCHEDULER, CORE, *_READ):
        cls.load()


def version() -> str:
    return str(getattr(importlib.import_module("vllm"), "__version__", ""))


def scheduler_of(core: Any) -> Any:
    return getattr(core, "scheduler", None)


def has_own_tracing(async_engine: Any) -> bool:
    return async_engine.observability_config.otlp_traces_endpoint is not None


def model_name(scheduler: Any) -> str:
    return str(scheduler.vllm_config.model_config.served_model_name)


def has_remote_workers(scheduler: Any) -> bool:
    executor = scheduler.vllm_config.parallel_config.distributed_executor_backend
    return executor not in ("uni", "external_launcher")


def read_arrival(request: Any) -> tuple[str, int, float, Mapping[str, str] | None] | None:
    """Return a request's id, prompt tokens, `time.time()` of arrival and trace headers.

    Return None for a session whose input is streamed, as it also waits for its client.
    """
    if request.resumable:
        return None
    headers = request.trace_headers
    return request.request_id, request.num_prompt_tokens, request.arrival_time, headers


def read_end(request: Any) -> tuple[str, int, str]:
    """Return a request's id, its output tokens and why it ended, which is empty if unknown."""
    reason, written = request.get_finished_reason(), request.num_output_tokens
    said = "" if reason is None else str(reason)
    # The front end finds a stop string, and then aborts the request just as a client would.
    if said == "abort" and written and getattr(request.sampling_params, "stop", None):
        said = ""
    return request.request_id, written, said


def read_progress(scheduler: Any) -> list[tuple[str, int]]:
    """Return each open request's id and its output tokens so far."""
    return [(id, request.num_output_tokens) for id, request in scheduler.requests.items()]


def read_step(
    scheduler: Any, output: Any
) -> tuple[Mapping[str, int], int, dict[str, tuple[int, int]], Collection[str]]:
    """Return a step's tokens, context, admitted and preempted, as `TracedEngine.step` has them."""
    old, requests = output.scheduled_cached_reqs, scheduler.requests
    context, admitted = sum(old.num_computed_tokens), {}
    for new in output.scheduled_new_reqs:  # The second model runner has the resumed ones here.
        context += new.num_computed_tokens
        admitted[new.req_id] = new.num_computed_tokens, requests[new.req_id].num_tokens
    for id in old.resumed_req_ids:
        admitted[id] = old.num_computed_tokens[old.req_ids.index(id)], requests[id].num_tokens
    return output.num_scheduled_tokens, context, admitted, output.preempted_req_ids or ()
