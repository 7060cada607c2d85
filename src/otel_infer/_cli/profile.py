"""otel-infer profile"""

from pathlib import Path
from typing import Any

import click

from otel_infer._cli.options import Assignment, Sizes, each_name_once, measuring_options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--runtime",
    type=click.Choice(["onnxruntime", "openvino", "litert", "onert"]),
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
    type=Assignment("INPUT=N,N", Sizes()),
    multiple=True,
    callback=each_name_once,
    help="The whole shape of an input.",
)
@click.option(
    "--sweep",
    type=Assignment("NAME=N,N", Sizes()),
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
@click.option("--name", help="The model's name in the results. The default is its file's.")
@measuring_options
def profile(
    model: Path, name: str | None, sweep: tuple[str, tuple[int, ...]] | None, **options: Any
) -> None:
    """Run a model file on its runtime, and show where the time went."""
    from otel_infer._cli.measuring import Measurement
    from otel_infer._cli.sweep import Sweep

    if sweep and not sweep[1]:
        raise click.BadParameter("it needs at least one size", param_hint="--sweep")
    swept = Sweep(*sweep) if sweep else None
    Measurement(name=name or model.absolute().stem, sweep=swept, **options).run(model)
