"""Prints the module of the class on which `Event` is built."""

import otel_infer

print(otel_infer.Event.__base__.__module__)
