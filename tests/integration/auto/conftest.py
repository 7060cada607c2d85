import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.models import reshape_model
from support.processes import PROGRAMS
from support.receivers import free_port


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reshape_model(tmp_path / "tiny.onnx")


@pytest.fixture
def serve_and_terminate():
    """Starts uvicorn through a launcher, and terminates it once each worker has made its runs."""

    def serve(launcher, workers, variables=()):
        server = f"uvicorn web_app:app --host 127.0.0.1 --port {free_port()} --workers {workers}"
        command = [*launcher, sys.executable, "-m", *server.split(), "--app-dir", PROGRAMS / "auto"]
        with subprocess.Popen(command, env=os.environ | dict(variables)) as process:
            try:
                while len(list(Path().glob("*.ready"))) < workers:
                    assert process.poll() is None
                    time.sleep(0.05)
            finally:
                process.terminate()

    return serve
