"""The commands that measure a model: `profile` and `demo`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from otel_infer._adapters.interface import model_id
from otel_infer._tools.cli import common
from otel_infer._tools.profiling.loading import RUNTIMES

_Command = Callable[..., None]

_MAX_THREADS = 4096
_SIZE = click.IntRange(0)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_HUB_ID = re.compile(r"(?!.*(--|\.\.))(?:(?P<owner>\w[\w.-]*)/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(onnx|ort|xml|tflite|circle|pt2?|pth|ckpt|bin|safetensors|json|pb|h5|keras|gguf|zip)",
    re.IGNORECASE,
)


class _ModelPath(click.Path):
    """A path, or a model's id on Hugging Face.

    What looks like a mistyped path is never sent there, unless --runtime says that it is meant.
    """

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        runtime = ctx and ctx.params.get("runtime")  # If not given, it is no string.
        if (hub_id := _HUB_ID.fullmatch(value)) and not _FILE_NAME.fullmatch(value):
            has_owner = hub_id["owner"] and not Path(hub_id["owner"]).exists()
            if runtime == "pytorch" or (has_owner and not isinstance(runtime, str)):
                return Path(value)
        return super().convert(value, param, ctx)


class _Assignment(click.ParamType):  # type: ignore[type-arg]
    """NAME=VALUE, as a pair."""

    def __init__(self, name: str, value_type: Any) -> None:
        self.name = name
        self._value_type = value_type

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name, equals, text = value.partition("=")
        if not (name and equals and text):
            self.fail(f"{value!r} is not of the form {self.name}", param, ctx)
        return name, self._value_type.convert(text, param, ctx)


class _Sizes(click.ParamType):  # type: ignore[type-arg]
    """A tuple of sizes, written as 1,16 or 1x16, perhaps in brackets."""

    name = "N,N"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = value.strip("[]() ").rstrip(",")
        parts = re.split("[,x]", text) if text else []
        return tuple(_SIZE(part, param, ctx) for part in parts)


def _to_dict(ctx: click.Context, param: click.Parameter, pairs: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice", ctx, param)
    return values


def _mapping_option(
    flag: str, name: str, form: str, value_type: Any, help: str
) -> Callable[[_Command], _Command]:
    """Make a repeatable NAME=VALUE option, which reaches the command as a dict."""
    assignment = _Assignment(form, value_type)
    return click.option(flag, name, type=assignment, multiple=True, callback=_to_dict, help=help)


def _measurement_options(command: _Command) -> _Command:
    options = [
        click.option("--runs", type=click.IntRange(1), default=20, help="Runs to measure."),
        click.option("--warmup", type=click.IntRange(0), default=3, help="Unmeasured runs first."),
        click.option(
            "--threads", type=click.IntRange(1, _MAX_THREADS), help="Threads within each operator."
        ),
        click.option(
            "--out",
            type=click.Path(path_type=Path),
            default="otel-infer-out",
            metavar="DIR",
            help="Where to write the results.",
        ),
        common.endpoint_option,
        common.protocol_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(context_settings={"show_default": True})
@click.argument("model", type=_ModelPath(exists=True, path_type=Path))
@click.option(
    "--runtime",
    type=click.Choice(list(RUNTIMES)),
    is_eager=True,  # The model's argument depends on it.
    help="The default goes by the file's suffix.",
)
@_mapping_option(
    "--dim", "dims", "NAME=N", _SIZE, "The size of a named dimension. One not given is 1."
)
@_mapping_option("--shape", "shapes", "INPUT=N,N", _Sizes(), "The whole shape of an input.")
@click.option(
    "--sweep",
    type=_Assignment("NAME=N,N", _Sizes()),
    help="Measure at each of these sizes of a named dimension, or numbers of `threads`.",
)
@click.option(
    "--tune",
    is_flag=True,
    help="Try other settings, int8 and other runtimes, and say which are faster.",
)
@click.option(
    "--time-limit",
    type=click.IntRange(1, 86_400),
    default=100,
    metavar="SECONDS",
    help="The most time that --tune may take.",
)
@_mapping_option(
    "--input",
    "files",
    "NAME=FILE.npy",
    _FILE,
    "The values of an input. One not given is generated.",
)
@click.option(
    "--provider",
    "providers",
    multiple=True,
    metavar="NAME",
    help="An execution provider or a device, such as cuda. The default is the CPU.",
)
@click.option(
    "--custom-ops",
    "libraries",
    type=_FILE,
    multiple=True,
    help="A library of custom operators to load.",
)
@click.option(
    "--trust-model-code",
    "trusted",
    is_flag=True,
    help="Let a PyTorch model run code of its own, which can do anything that you can.",
)
@click.option("--signature", metavar="NAME", help="Which of a LiteRT model's signatures to run.")
@click.option("--name", help="The model's name in the results. The default is its file's.")
@_measurement_options
def profile(
    model: Path,
    name: str | None,
    sweep: tuple[str, tuple[int, ...]] | None,
    tune: bool,
    time_limit: int,
    **options: Any,
) -> None:
    """Run a model on its runtime, and show where the time went and what to change.

    MODEL is a file, a folder, or an id on Hugging Face such as google-t5/t5-small.
    """
    from otel_infer._tools.cli.measurement import Measurement
    from otel_infer._tools.cli.sweep import THREADS, Sweep

    if sweep and not sweep[1]:
        raise click.BadParameter("it needs at least one size", param_hint="--sweep")
    if sweep and sweep[0] == THREADS and not all(1 <= n <= _MAX_THREADS for n in sweep[1]):
        raise click.BadParameter(f"threads go from 1 to {_MAX_THREADS}", param_hint="--sweep")
    if sweep and tune:
        raise click.UsageError("--tune works at one size: give --dim in place of --sweep")
    source = click.get_current_context().get_parameter_source("time_limit")
    if not tune and source is not click.core.ParameterSource.DEFAULT:
        raise click.UsageError("--time-limit is for --tune")
    Measurement(
        name=name or _default_name(model),
        sweep=Sweep(*sweep) if sweep else None,
        tuning_seconds=time_limit if tune else None,
        **options,
    ).run(model)


def _default_name(model: Path) -> str:
    if not model.exists():
        return model.as_posix()
    is_pretrained = (model / "config.json").is_file()
    return model_id(str(model.absolute())) if is_pretrained else model.absolute().stem


@click.command(context_settings={"show_default": True})
@_measurement_options
@click.option("--verdicts", is_flag=True, help="Serve it, slow some runs, and say why each was.")
def demo(verdicts: bool, **options: Any) -> None:
    """Profile a small model that is built on the spot. Needs no network."""
    from otel_infer._tools.cli.measurement import Measurement, importing_runtime

    hints = ["To profile a model of your own: otel-infer profile MODEL.onnx"]
    if not options["otlp_endpoint"]:
        hints.insert(0, "To see it in Jaeger or Tempo, add --otlp-endpoint http://localhost:4318")
    measurement = Measurement(name="demo", dims={"batch": 1}, hints=hints, **options)
    with importing_runtime("onnxruntime"):
        from otel_infer._tools.cli.demo_service import serve, write_demo_model
    measurement.checked_settings()  # before the model is written among earlier results
    model = measurement.out / "demo.onnx"
    write_demo_model(model, with_suppression=verdicts)
    if verdicts:
        serve(measurement, model)
    else:
        measurement.run(model)
