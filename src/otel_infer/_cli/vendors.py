"""A command that imports a runtime for its own ends must not have it call home."""

import os


def switch_off_vendors_telemetry() -> None:
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")
