"""The entry point that vLLM loads in each of its processes.

Everybody who has both packages pays for this file, so it imports nothing until it is asked to.
"""

import os
import sys

_VARIABLE = "OTEL_INFER_VLLM"


def register() -> None:
    """Trace vLLM if the variable says so, or if it is unset and every runtime is being traced."""
    # vLLM has imported PyTorch by now, which under `otel-infer run` loads this module.
    if os.environ.get(_VARIABLE) or "otel_infer._auto.instrumentor" in sys.modules:
        try:
            _register()
        except Exception as error:
            from otel_infer._util.log import logger

            logger.warning("otel-infer cannot trace vLLM: %s", error)
            os.environ[_VARIABLE] = "false"  # Its children need not say so again.


def _register() -> None:
    from otel_infer._auto import instrumentor
    from otel_infer._runtimes.vllm import patching
    from otel_infer._util import environment as env

    running = instrumentor.running_tracer()
    if running is not None:
        # Their wrappers would be compiled into vLLM's model, and captured in its graphs.
        patching.call_in_worker(lambda: running.exclude("transformers", "torch"))
    is_default = running is not None
    if env.Sources().pick(_VARIABLE, None, _VARIABLE, parse=env.boolean, default=is_default):
        tracer = running or instrumentor.tracer_without_command()
        patching.trace_engines(tracer.host, tracer.flush)
