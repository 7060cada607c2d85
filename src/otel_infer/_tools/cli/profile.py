"""The commands that measure a model: `profile` and `demo`."""

import re
from pathlib import Path
from typing import Any

import click

from otel_infer._adapters.interface import model_id
from otel_infer._tools.cli.options import Assignment, SizesOption, each_name_once, measuring_options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_HUB_ID = re.compile(r"(?!.*(--|\.\.))(?:(?P<owner>\w[\w.-]*)/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(onnx|ort|xml|tflite|circle|pt2?|pth|ckpt|bin|safetensors|json|pb|h5|keras|gguf|zip)",
    re.IGNORECASE,
)


class _ModelPath(click.Path):
    """A path, or a model's id on Hugging Face. What looks like a mistyped path is never sent there,
    unless --runtime says that it is meant.
    """

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        runtime = ctx and ctx.params.get("runtime")  # If not given, it is no string.
        if (found := _HUB_ID.fullmatch(value)) and not _FILE_NAME.fullmatch(value):
            has_owner = found["owner"] and not Path(found["owner"]).exists()
            if runtime == "pytorch" or (has_owner and not isinstance(runtime, str)):
                return Path(value)
        return super().convert(value, param, ctx)


@click.command(context_settings={"show_default": True})
@click.argument("model", type=_ModelPath(exists=True, path_type=Path))
@click.option(
    "--runtime",
    type=click.Choice(["onnxruntime", "openvino", "litert", "onert", "pytorch"]),
    is_eager=True,  # The model's argument depends on it.
    help="The default goes by the file's suffix.",
)
@click.option(
    "--dim",
    "dims",
    type=Assignment("NAME=N", click.IntRange(0)),
    multiple=True,
    callback=each_name_once,
    help="The size of a named dimension. One not given is 1.",
)
@click.option(
    "--shape",
    "shapes",
    type=Assignment("INPUT=N,N", SizesOption()),
    multiple=True,
    callback=each_name_once,
    help="The whole shape of an input.",
)
@click.option(
    "--sweep",
    type=Assignment("NAME=N,N", SizesOption()),
    help="Measure at each of these sizes of a named dimension.",
)
@click.option(
    "--input",
    "files",
    type=Assignment("NAME=FILE.npy", _FILE),
    multiple=True,
    callback=each_name_once,
    help="The values of an input. One not given is generated.",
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
@measuring_options
def profile(
    model: Path, name: str | None, sweep: tuple[str, tuple[int, ...]] | None, **options: Any
) -> None:
    """Run a model on its runtime, and show where the time went.

    MODEL is a file, a folder, or an id on Hugging Face such as google-t5/t5-small.
    """
    from otel_infer._tools.cli.measuring import Measurement, Sweep

    if sweep and not sweep[1]:
        raise click.BadParameter("it needs at least one size", param_hint="--sweep")
    swept = Sweep(*sweep) if sweep else None
    Measurement(name=name or _name_of(model), sweep=swept, **options).run(model)


def _name_of(model: Path) -> str:
    if not model.exists():
        return model.as_posix()
    is_pretrained = (model / "config.json").is_file()
    return model_id(str(model.absolute())) if is_pretrained else model.absolute().stem


@click.command(context_settings={"show_default": True})
@measuring_options
@click.option("--verdicts", is_flag=True, help="Serve it, slow some runs, and say why each was.")
def demo(verdicts: bool, **options: Any) -> None:
    """Profile a small model that is built on the spot. Needs no network."""
    from otel_infer._tools.cli.measuring import Measurement, needing

    measurement = Measurement(name="demo", dims={"batch": 1}, **options)
    with needing("onnxruntime"):
        from otel_infer._tools.cli.demo_service import write_demo_model
    measurement.check()
    model = measurement.out / "demo.onnx"
    write_demo_model(model, with_suppression=verdicts)
    if verdicts:
        from otel_infer._tools.cli.demo_service import serve

        serve(measurement, model)
    else:
        measurement.run(model)
    if not measurement.otlp_endpoint:
        click.echo("To see it in Jaeger or Tempo, add --otlp-endpoint http://localhost:4318")
    click.echo("To profile a model of your own: otel-infer profile MODEL.onnx")
