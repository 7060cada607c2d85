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
# Hidden, so that no name of ours can be confused with one of a runtime's. A call through the PLT
# would miss the caches once more.
LINUX_FLAGS = ["-fvisibility=hidden", "-fno-plt"]
ALL_ARE_REQUIRED = os.environ.get("OTEL_INFER_REQUIRE_NATIVE") == "1"

if ALL_ARE_REQUIRED and not (HAS_HOOKS and HAS_GIL):
    sys.exit("OTEL_INFER_REQUIRE_NATIVE is set, but the hooks need Linux and a Python with the GIL")


def optimisation(variable: str) -> list[str]:
    """Flags in this variable replace Python's own, and may have been set for some other purpose."""
    flags = os.environ.get(variable, "-O").split()
    return [] if any(flag.startswith("-O") for flag in flags) else ["-O3", "-DNDEBUG"]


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
        extra_compile_args=[*flags, *LINUX_FLAGS] if HAS_HOOKS else list(flags),
        optional=not ALL_ARE_REQUIRED,
    )


extensions = [
    extension("otel_infer._core._native", *optimisation("CFLAGS")),
    extension("otel_infer._runtimes.torch._bypass", *optimisation("CFLAGS")),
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
    flags = "-std=c++17", *optimisation("CXXFLAGS")
    extensions += [extension(f"otel_infer._runtimes.{hook}", *flags) for hook in hooks]

setup(
    # The recorder relies on the GIL, and loading it would turn that back on.
    ext_modules=extensions if HAS_GIL else [],
    options={"build_ext": {"parallel": os.cpu_count()}},
)
