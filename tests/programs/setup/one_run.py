"""Makes one run as the variables say, and prints any change to them that a thread could see."""

import sys

import otel_infer as oi


def print_changes(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        print(event, arguments)


sys.addaudithook(print_changes)
with oi.configure() as telemetry, telemetry.run("long"):
    pass
