"""Declares the native parts. Where one cannot be built, the package does without it.

With OTEL_INFER_REQUIRE_NATIVE=1, as in `make wheel`, a part that cannot be built fails the build.
"""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("src/otel_infer/_core/native")
HOOKS = Path("src/otel_infer/_runtimes")
INCLUDE = Path("src/otel_infer/include")
HAS_HOOKS = sys.platform == "linux"
HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
ALL_ARE_REQUIRED = os.environ.get("OTEL_INFER_REQUIRE_NATIVE") == "1"

if ALL_ARE_REQUIRED and not (HAS_HOOKS and HAS_GIL):
    sys.exit("OTEL_INFER_REQUIRE_NATIVE is set, but the hooks need Linux and a Python with the GIL")


def extension(name: str, *flags: str) -> Extension:
    """From the folder `native` in the module's package."""
    folder = Path("src", *name.split(".")[:-1], "native")
    sources = [file for file in folder.glob("*.c*") if HAS_HOOKS or "buffer" not in file.name]
    return Extension(
        name,
        sources=sorted(map(Path.as_posix, sources)),
        depends=sorted(
            map(
                Path.as_posix,
                (file for one in {folder, CORE, INCLUDE, HOOKS} for file in one.glob("*.h")),
            )
        ),
        include_dirs=[CORE.as_posix(), INCLUDE.as_posix()],
        # Hidden, so that no name of ours can be confused with one of a runtime's.
        extra_compile_args=[*flags, "-fvisibility=hidden"] if HAS_HOOKS else [],
        optional=not ALL_ARE_REQUIRED,
    )


extensions = [
    extension("otel_infer._core._native"),
    extension("otel_infer._runtimes.torch._bypass"),
]
if HAS_HOOKS:
    hooks = (
        "litert._delegate",
        "llama_cpp._node_hook",
        "onert._observer_hook",
        "onnxruntime._step_hook",
        "openvino._collector",
        "torch.operators._operator_hook",
    )
    extensions += [extension(f"otel_infer._runtimes.{hook}", "-std=c++17") for hook in hooks]

setup(
    # The recorder relies on the GIL, and loading it would turn that back on.
    ext_modules=extensions if HAS_GIL else [],
    options={"build_ext": {"parallel": os.cpu_count()}},
)
