from setuptools import Extension, setup

import otel_infer

native = Extension(
    "tinyrt._native",
    ["binding.cc", "runtime.cc"],
    include_dirs=[otel_infer.get_include()],  # Or keep a copy of the header.
    extra_compile_args=["-std=c++17"],
)
setup(packages=["tinyrt"], ext_modules=[native])
