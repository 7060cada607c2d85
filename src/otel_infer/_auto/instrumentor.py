"""The entry point that `opentelemetry-instrument` loads."""

import os
from functools import partial

import wrapt

from otel_infer._adapters.registry import registry
from otel_infer._auto import hooks
from otel_infer._util.files import begin_command


class Instrumentor:
    """Not a BaseInstrumentor, whose package pins the API's version and so stays optional."""

    def instrument(self, **options: object) -> None:
        if os.environ.get("OTEL_INFER_CHROME_TRACE"):
            begin_command(afresh=False)
        active = hooks.start(writes_tables=False)

        def instrument(runtime: str, _: object) -> None:
            active.instrument(runtime)

        for runtime in (entry.runtime for entry in registry()):
            wrapt.register_post_import_hook(partial(instrument, runtime), runtime)

    def uninstrument(self, **options: object) -> None:
        hooks.stop()
