"""Everything that `configure` can be told, checked before any of it is used."""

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


def _native_hooks(sources: env.Sources) -> bool:
    """Even `testing.capture`, which reads no other variable, must heed this one."""
    return sources.pick(
        "native_hooks", None, "OTEL_INFER_NATIVE_HOOKS", parse=env.boolean, default=True
    )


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
    native_hooks: bool = field(default_factory=lambda: _native_hooks(env.Sources()))
    flush_at_exit: bool = False  # only for `otel-infer run`, which is itself the request to write
    disabled: bool = False
    lossless: bool = False  # for tests and commands, which would rather use memory than drop


def _seconds_or_word(text: str) -> object:
    try:
        return text.lower() if text.lower() in ("p99", "auto") else float(text)
    except ValueError:
        raise ValueError(f"expected a number of seconds, p99 or auto, not {text!r}") from None


_DETAIL_FIELDS: Final[dict[str, Callable[[str], object]]] = {
    "ratio": env.number,
    "per_second": env.number,
    "keep_if_slow": _seconds_or_word,
    "keep_if_failed": env.boolean,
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
    parse = env.one_of("true", "false")  # The SDK does not take 1 for true, so neither do we.
    return (sources or env.Sources()).pick(
        "disabled",
        None,
        "OTEL_SDK_DISABLED",
        parse=lambda text: parse(text) == "true",
        default=False,
    )


def read_settings(
    arguments: Mapping[str, Any], has_provider: bool, sources: env.Sources
) -> Settings:
    if sdk_disabled(sources):
        return Settings(disabled=True, native_hooks=False)

    def pick(name: str, parse: Any, default: Any = None) -> Any:
        variable = f"OTEL_INFER_{name.upper()}"
        return sources.pick(name, arguments.get(name), variable, parse=parse, default=default)

    usual = Settings()
    settings = Settings(
        service_name=sources.pick(
            "service_name",
            arguments.get("service_name"),
            "OTEL_SERVICE_NAME",
            parse=env.text,
            default=None,
        ),
        otlp=read_otlp_settings(arguments, has_provider, sources),
        max_request_bytes=read_max_request_bytes(arguments, sources),
        chrome_trace=pick("chrome_trace", env.path),
        chrome_trace_max_bytes=pick(
            "chrome_trace_max_bytes", env.positive_integer, CHROME_TRACE_MAX_BYTES
        ),
        chrome_trace_max_files=pick(
            "chrome_trace_max_files", env.positive_integer, CHROME_TRACE_MAX_FILES
        ),
        exec_time=pick("exec_time", env.path),
        summary=pick("summary", env.path),
        detail=_read_detail(sources, arguments.get("detail")),
        max_spans_per_run=pick("max_spans_per_run", env.positive_integer, usual.max_spans_per_run),
        max_spans_per_trace=pick(
            "max_spans_per_trace", env.positive_integer, usual.max_spans_per_trace
        ),
        error_messages=pick("error_messages", env.boolean, False),
        short_names=pick("short_names", env.boolean, False),
        operators=pick("operators", env.boolean, False),
        native_hooks=_native_hooks(sources),
    )
    named: dict[Path, str] = {}
    for name in ("chrome_trace", "exec_time", "summary"):
        if (path := getattr(settings, name)) and named.setdefault(path.resolve(), name) != name:
            raise ConfigurationError(
                f"{named[path.resolve()]} and {name} are the same file, {path}"
            )
    return settings
