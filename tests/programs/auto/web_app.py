"""An application for uvicorn. Each worker infers as it starts, and then writes `PID.ready`."""

import os
from pathlib import Path

import fastapi
from app import infer

infer()
# By the time of this, uvicorn has its own handler for SIGTERM.
app = fastapi.FastAPI(on_startup=[lambda: Path(f"{os.getpid()}.ready").touch()])
