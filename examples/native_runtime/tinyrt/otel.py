"""The runtime's adapter. otel-infer finds it through the entry point in pyproject.toml."""

from collections.abc import Callable

import tinyrt
from otel_infer import adapters


def accepts(target: object) -> bool:
    return isinstance(target, tinyrt.Model)


def instrument(host: adapters.Host, model: tinyrt.Model, options: adapters.Options) -> None:
    traced = adapters.TracedModel(host, options.name or "perceptron", runtime="tinyrt")
    is_connected = tinyrt._native.connect(model.native, adapters.c_table())
    why = None if is_connected else "tinyrt could not connect to otel-infer's C core"
    model.around_call = lambda values: traced.native_call(lambda: [[len(values)]], why_no_jobs=why)


def uninstrument(model: tinyrt.Model) -> None:
    vars(model).pop("around_call", None)


def instrument_all(host: adapters.Host) -> Callable[[], None]:
    def loaded(model: tinyrt.Model) -> None:
        instrument(host, model, adapters.Options(automatic=True))

    tinyrt.on_load.append(loaded)
    return lambda: tinyrt.on_load.remove(loaded)
