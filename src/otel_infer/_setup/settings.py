"""Reads and checks all of `configure`'s arguments and variables, before any is used."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from otel_infer._delivery.detail import EVERY_RUN, Detail
from otel_infer._exporters.chrome import CHROME_TRACE_MAX_BYTES, CHROME_TRACE_MAX_FILES
from otel_infer._exporters.otlp.settings import (
    MAX_REQUEST_BYTES,
    OtlpSettings,
    read_max_request_bytes,
    read_otlp_settings,
)
from otel_infer._util import environment as env
from otel_infer._util.errors import ConfigurationError


def _read_native_hooks(sources: env.Sources) -> bool:
    """Read the one variable that even `testing.capture` heeds."""
    return sources.pick(
        "native_hooks", None, "OTEL_INFER_NATIVE_HOOKS", parse=env.boolean, default=True
    )


FILE_SETTINGS: Final = ("chrome_trace", "exec_time", "summary")


@dataclass(frozen=True, slots=True)
class Settings:
    service_name: str | None = None
    otlp: OtlpSettings | None = None
    max_request_bytes: int = MAX_REQUEST_BYTES  # also for a stock provider's endpoints
    chrome_trace: Path | None = None
    chrome_trace_max_bytes: int = CHROME_TRACE_MAX_BYTES
    chrome_trace_max_files: int = CHROME_TRACE_MAX_FILES
    exec_time: Path | None = None
    summary: Path | None = None
    detail: Detail | None = None
    default_detail: Detail = EVERY_RUN
    max_spans_per_run: int = 5000
    max_spans_per_trace: int = 8000  # under Tempo's 5 MB, at up to 600 bytes each
    error_messages: bool = False
    short_names: bool = False
    operators: bool = False  # for a PyTorch module that is instrumented without saying
    device_time: bool = False  # likewise
    native_hooks: bool = field(default_factory=lambda: _read_native_hooks(env.Sources()))
    flush_at_exit: bool = False  # only for `otel-infer run`, which is itself the request to write
    metrics_seconds: float | None = None  # likewise: how often it sends metrics to its endpoint
    disabled: bool = False
    lossless: bool = False  # for tests and commands, which would rather use memory than drop


def _parse_slow_threshold(text: str) -> object:
    try:
        return text.lower() if text.lower() in ("p99", "auto") else float(text)
    except ValueError:
        raise ValueError(f"expected a number of seconds, p99 or auto, not {text!r}") from None


_DETAIL_FIELDS: Final[dict[str, Callable[[str], object]]] = {
    "ratio": env.number,
    "per_second": env.number,
    "keep_if_slow": _parse_slow_threshold,
    "keep_if_failed": env.boolean,
    "keep_unsampled": env.boolean,
}


def _read_detail(sources: env.Sources, argument: object) -> Detail | None:
    if argument is not None:
        if not isinstance(argument, Detail):
            raise ConfigurationError(f"detail: expected a Detail, not {type(argument).__name__}")
        sources.chosen["detail"] = env.Choice(argument, "argument")
        return argument
    fields: dict[str, Any] = {}
    for name, read in _DETAIL_FIELDS.items():

        def parse(text: str, name: str = name, read: Callable[[str], Any] = read) -> object:
            return getattr(Detail(**{name: read(text)}), name)

        variable = f"OTEL_INFER_DETAIL_{name.upper()}"
        value = sources.pick(f"detail.{name}", None, variable, parse=parse, default=None)
        if value is not None:
            fields[name] = value
    return Detail(**fields) if fields else None


def sdk_disabled(sources: env.Sources | None = None) -> bool:
    def parse(text: str) -> bool:
        return env.one_of("true", "false")(text) == "true"  # The SDK does not take 1 for true.

    sources = sources or env.Sources()
    return sources.pick("disabled", None, "OTEL_SDK_DISABLED", parse=parse, default=False)


def read_settings(
    arguments: Mapping[str, Any], has_provider: bool, sources: env.Sources
) -> Settings:
    if sdk_disabled(sources):
        return Settings(disabled=True, native_hooks=False)

    defaults = Settings()

    def pick(name: str, parse: Callable[[Any], Any], prefix: str = "OTEL_INFER_") -> Any:
        variable, default = prefix + name.upper(), getattr(defaults, name)
        return sources.pick(name, arguments.get(name), variable, parse=parse, default=default)

    settings = Settings(
        service_name=pick("service_name", env.text, prefix="OTEL_"),
        otlp=read_otlp_settings(arguments, has_provider, sources),
        max_request_bytes=read_max_request_bytes(arguments, sources),
        chrome_trace=pick("chrome_trace", env.path),
        chrome_trace_max_bytes=pick("chrome_trace_max_bytes", env.positive_integer),
        chrome_trace_max_files=pick("chrome_trace_max_files", env.positive_integer),
        exec_time=pick("exec_time", env.path),
        summary=pick("summary", env.path),
        detail=_read_detail(sources, arguments.get("detail")),
        max_spans_per_run=pick("max_spans_per_run", env.positive_integer),
        max_spans_per_trace=pick("max_spans_per_trace", env.positive_integer),
        error_messages=pick("error_messages", env.boolean),
        short_names=pick("short_names", env.boolean),
        operators=pick("operators", env.boolean),
        device_time=pick("device_time", env.boolean),
        native_hooks=_read_native_hooks(sources),
    )
    setting_of_file: dict[Path, str] = {}
    for name in FILE_SETTINGS:
        if path := getattr(settings, name):
            first = setting_of_file.setdefault(path.resolve(), name)
            if first != name:
                raise ConfigurationError(f"{first} and {name} are the same file, {path}")
    return settings
