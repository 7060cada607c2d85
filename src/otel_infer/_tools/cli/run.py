"""The `run` command, which passes its options on as variables and then becomes the program."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

import click

from otel_infer._auto import startup
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._exporters.otlp.settings import read_otlp_settings
from otel_infer._setup.settings import FILE_SETTINGS, read_settings
from otel_infer._tools.cli import common
from otel_infer._util.environment import Sources
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import begin_command, check_replaceable
from otel_infer._util.text import one_line


def _variable(setting: str) -> str:
    return ("OTEL_" if setting == "service_name" else "OTEL_INFER_") + setting.upper()


def _withheld_credentials(options: Mapping[str, object]) -> list[str]:
    """List our variables whose credentials are not for the endpoint in `--otlp-endpoint`.

    They are for the endpoint that was set beside them, which the program will no longer see.
    """
    sources = Sources()
    if not (options["otlp_endpoint"] and read_otlp_settings(options, False, sources)):
        return []
    settings = ("otlp_headers", "otlp_client_key", "otlp_client_certificate")
    return [_variable(name) for name in settings if sources.chosen[name].source != _variable(name)]


def _program_environment(options: Mapping[str, object]) -> dict[str, str]:
    """Return the program's variables, or raise if it could not use one of them."""
    withheld = _withheld_credentials(options)
    variables = {_variable(name): str(v) for name, v in options.items() if v is not None}
    # They are checked as the program will read them. An empty variable counts as unset.
    os.environ.update(variables | dict.fromkeys(withheld, ""))
    settings = read_settings({}, False, Sources())

    for name in FILE_SETTINGS:
        if path := getattr(settings, name):
            with common.writing(path):
                check_replaceable(path)
            variables[_variable(name)] = str(path)  # Absolute, as the program may change folder.
    if settings.exec_time:
        ExecTimeTable(settings.exec_time)  # It raises if the file is no table.
    if not settings.disabled:
        begin_command(afresh=True)
        search_path = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return {name: value for name, value in os.environ.items() if name not in withheld} | variables


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--service-name", metavar="NAME")
@common.endpoint_option
@common.protocol_option
@click.option("--chrome-trace", metavar="FILE", help="Write a Chrome trace.")
@click.option("--exec-time", metavar="FILE", help="Merge into an exec-time table at the end.")
@click.option("--summary", metavar="FILE", help="Write the table of runs at the end.")
@click.option("--ratio", "detail_ratio", metavar="SHARE", help="The share of runs to detail.")
@click.option("--per-second", "detail_per_second", metavar="N", help="Detailed runs a second.")
@click.option("--keep-if-slow", "detail_keep_if_slow", metavar="SECONDS|p99|auto")
@click.option("--keep-if-failed", "detail_keep_if_failed", is_flag=True, default=None)
@click.option("--keep-unsampled", "detail_keep_unsampled", is_flag=True, default=None)
def run(command: tuple[str, ...], **options: str | bool | None) -> None:
    """Run a Python program with its models traced: otel-infer run -- python app.py"""
    if not command[0]:
        raise OtelInferError("the command is empty")
    environment = _program_environment(options)
    # Python ignores these, and an ignored signal stays ignored in the program.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        # In place of this process, so that signals and the exit status are the program's own.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OtelInferError(f"cannot run {command[0]}: {one_line(error)}") from None
