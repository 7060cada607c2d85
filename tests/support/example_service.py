"""Runs examples/service.py under uvicorn."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import requests

from support.needs import need_download
from support.processes import ROOT


@contextmanager
def serving(endpoint, **variables):
    """Yields a function that embeds so many words, in the trace of that number."""
    need_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    variables = {**os.environ, **variables, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}

    def embed(words, trace):
        response = requests.get(
            f"http://127.0.0.1:{port}/embed",
            params={"text": "fox " * words},
            headers={"traceparent": f"00-{trace:032x}-{trace:016x}-01"},
            timeout=60,
        )
        return response.json()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "examples.service:app", "--fd", str(number)]
        offline = {**variables, "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, cwd=ROOT, env=offline, pass_fds=[number]) as server:
            listener.close()  # So that a server that dies refuses, rather than hangs.
            try:
                yield embed
            finally:
                server.terminate()
