"""A runtime that otel-infer does not know."""


class Model:
    def __call__(self, x):
        return 1 / x
