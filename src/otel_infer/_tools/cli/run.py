"""otel-infer run"""

import os
import signal
from pathlib import Path

import click

from otel_infer._auto import startup
from otel_infer._exporters.exec_time import ExecTimeTable
from otel_infer._exporters.otlp.settings import OURS, read_otlp_settings
from otel_infer._setup.settings import read_settings
from otel_infer._tools.cli.options import otlp_options
from otel_infer._util.environment import Sources
from otel_infer._util.errors import OtelInferError
from otel_infer._util.files import begin_command, check_replaceable
from otel_infer._util.text import one_line

_PATHS = ("chrome_trace", "exec_time", "summary")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--service-name", metavar="NAME")
@otlp_options
@click.option("--chrome-trace", metavar="FILE", help="Write a Chrome trace.")
@click.option("--exec-time", metavar="FILE", help="Merge into an exec-time table at the end.")
@click.option("--summary", metavar="FILE", help="Write the table of runs at the end.")
@click.option("--ratio", "detail_ratio", metavar="SHARE", help="The share of runs to detail.")
@click.option("--per-second", "detail_per_second", metavar="N", help="Detailed runs a second.")
@click.option("--keep-if-slow", "detail_keep_if_slow", metavar="SECONDS|p99|auto")
@click.option("--keep-if-failed", "detail_keep_if_failed", is_flag=True, default=None)
def run(command: tuple[str, ...], **options: str | bool | None) -> None:
    """Run a Python program with its models traced: otel-infer run -- python app.py"""
    if not command[0]:
        raise OtelInferError("the command is empty")
    if options["otlp_endpoint"] and (otlp := read_otlp_settings(options, False, Sources())):
        # Our credentials are for the endpoint that was set beside them, which is now replaced.
        for variable in otlp.withheld:
            if variable.startswith(OURS):
                del os.environ[variable]
    for name, value in options.items():
        if value is not None:
            prefix = "OTEL_" if name == "service_name" else "OTEL_INFER_"
            os.environ[prefix + name.upper()] = str(value)

    settings = read_settings({}, False, Sources())
    for name in _PATHS:
        if path := getattr(settings, name):
            try:
                check_replaceable(path)
            except OSError as error:
                raise OtelInferError(f"cannot write {path}: {one_line(error)}") from None
            os.environ[f"OTEL_INFER_{name.upper()}"] = str(path)  # The program may change folder.
    if settings.exec_time:
        ExecTimeTable(settings.exec_time)

    if not settings.disabled:
        begin_command(afresh=True)
        search_path = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    # Python ignores these, and an ignored signal stays ignored in the program.
    for name in signal.Signals.__members__.keys() & {"SIGPIPE", "SIGXFSZ"}:
        signal.signal(signal.Signals[name], signal.SIG_DFL)
    try:
        # In place of this process, so that signals and the exit status are the program's own.
        os.execvp(command[0], command)
    except OSError as error:
        raise OtelInferError(f"cannot run {command[0]}: {one_line(error)}") from None
