"""The program's entry point, which turns every error into one line and exit status 2."""

import logging
import sys
from typing import NoReturn

import click

from otel_infer._util.errors import OtelInferError
from otel_infer._util.log import logger
from otel_infer._util.text import one_line, printable
from otel_infer._version import __version__


def _command_group() -> click.Group:
    """Return the group of commands. They are imported here, as loading the core can raise."""
    from otel_infer._core import core
    from otel_infer._tools.cli import convert, doctor, profile, report, run

    group = click.Group(
        commands=[
            *(convert.convert, convert.send, doctor.doctor, profile.demo, profile.profile),
            *(report.diff, report.explain, report.report, run.run),
        ],
        context_settings={"help_option_names": ["-h", "--help"]},
        help="Show which operator made an inference slow.",
    )
    return click.version_option(__version__, message=f"otel-infer %(version)s ({core.NAME})")(group)


def _fail(message: str, status: int = 2) -> NoReturn:
    click.echo(f"otel-infer: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)


def main() -> NoReturn:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("otel-infer: warning: %(message)s"))
    logger.addHandler(handler)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # Not every terminal can show every name.
    try:
        sys.exit(_command_group()(prog_name="otel-infer", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message())
    except click.Abort:
        _fail("interrupted", 130)
    except OtelInferError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory")
    except OSError as error:
        _fail(f"{error.filename}: {one_line(error)}" if error.filename else one_line(error))
