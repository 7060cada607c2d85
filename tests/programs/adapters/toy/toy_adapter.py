"""An adapter for `toyrt`. The variable TOY_FAULT names one thing for it to do wrong."""

import os
import threading
from dataclasses import replace

from toyrt import Model

import otel_infer as oi
from otel_infer import adapters

FAULT = os.environ.get("TOY_FAULT")
if FAULT == "missing import":
    import nothing_like_it  # noqa: F401
if FAULT == "exits":
    raise SystemExit("bye")


def fail_if(fault):
    if fault == FAULT:
        raise RuntimeError("on purpose")


def accepts(target):
    fail_if("accepts raises")
    return isinstance(target, Model)


def instrument(host, model, options):
    fail_if("instrument raises")
    if FAULT == "keeps the first settings" and type(model) is not Model:
        return
    if FAULT == "ignores suppression":
        host = replace(host, route=host.route.__self__._current_route)
    traced = adapters.TracedModel(host, options.name or "toy", "toyrt")

    class Traced(Model):
        def __call__(self, x):
            name = str(threading.get_ident()) if FAULT == "mixes threads up" else "invert"
            with traced.run() as run:
                if FAULT == "has no jobs":
                    return Model.__call__(self, x)
                with run.job(oi.Job(name)):
                    if FAULT == "changes the error" and not x:
                        raise IndexError
                    return Model.__call__(self, x) + (FAULT == "changes the output")

    model.__class__ = Traced


def uninstrument(model):
    if FAULT != "stays instrumented":
        model.__class__ = Model


def instrument_all(host):
    fail_if("instrument_all raises")
    Model.__init__ = lambda model: instrument(host, model, adapters.Options())
    return lambda: delattr(Model, "__init__")


if FAULT == "lacks a function":
    del uninstrument
