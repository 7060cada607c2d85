"""Loads and compiles a model, as a script in a process of its own: onert crashes on some files.

Its one argument is JSON: the search path, an empty folder, the model, and its backends.
"""

import json
import os
import sys


def main(search_path: list[str], folder: str, path: str, backends: str) -> None:
    sys.path[:] = search_path
    import onert
    from onert.native.libnnfw_api_pybind import prepare_config

    os.environ["WORKSPACE_DIR"] = folder
    os.environ["TRACING_MODE"] = os.environ["PROFILING_MODE"] = "0"  # These would write files.
    session = onert.infer.session(path, backends)
    if all(min(one.dims, default=0) >= 0 for one in session.get_inputs_tensorinfo()):
        session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        session.prepare()
    print("proven hook", flush=True)


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Exception:
        sys.exit(1)  # onert has printed the cause, and its exception has none.
