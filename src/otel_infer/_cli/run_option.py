"""The option by which the commands that read a trace are told what a run is."""

import click

run_option = click.option(
    "--run",
    metavar="NAME",
    help="The name of the slices or spans that are runs, in another program's trace.",
)
