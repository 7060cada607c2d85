"""Declares the C core. It is optional: where it cannot be built, its Python twin is used."""

from setuptools import Extension, setup

CORE = "src/otel_infer/_recording/native"
SOURCES = ("module", "recorder", "events", "bypass", "encode", "skim")

setup(
    ext_modules=[
        Extension(
            "otel_infer._recording._core",
            sources=[f"{CORE}/{name}.c" for name in SOURCES],
            depends=[f"{CORE}/core.h", f"{CORE}/recorder.h"],
            optional=True,
        )
    ]
)
