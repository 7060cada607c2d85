"""Reads which runs the Chrome traces in a folder hold."""

import gzip
import json
import os


def models_in(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    runs = [event for event in json.loads(content) if event.get("cat") in ("run", "span")]
    return [run["name"].removeprefix("infer ") for run in runs]


def traces_in(folder):
    """Return the models in each trace named `t.*`, with this process's id left out of its name."""
    own = f"pid{os.getpid()}"
    return {path.name.replace(own, "pid"): models_in(path) for path in folder.glob("t.*")}
