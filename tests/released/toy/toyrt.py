"""Another package's runtime, and its adapter."""

import contextlib

import otel_infer as oi
from otel_infer import adapters

INVERT = oi.Job("invert")


class Model:
    def __call__(self, x, around_layer=contextlib.nullcontext):
        with around_layer(INVERT):
            return [1 / value for value in x]


class Traced(Model):
    def __call__(self, x):
        with self.traced.run(input_shapes=lambda: {"x": [len(x)]}) as run:
            return super().__call__(x, run.job)


def accepts(target):
    return isinstance(target, Model)


def instrument(host, model, options):
    model.__class__, model.host, model.options = Traced, host, options
    model.traced = adapters.TracedModel(host, options.name or "toy", runtime="toyrt")


def uninstrument(model):
    model.__class__ = Model


def instrument_all(host):
    Model.__init__ = lambda model: instrument(host, model, adapters.Options(automatic=True))
    return lambda: delattr(Model, "__init__")
