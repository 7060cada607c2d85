"""Checks headers and TLS files, whose faults would otherwise show only as endless retries."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from otel_infer._util import environment as env
from otel_infer._util.text import one_line

_HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE: Final = re.compile(r"[\x20-\x7e]*")


def headers(value: object) -> dict[str, str]:
    """No message here quotes the credentials in the input, as `parse_env_headers` would."""
    pairs: list[tuple[object, object]]
    if isinstance(value, str):
        items = [item.partition("=") for item in value.split(",") if item.strip()]
        pairs = [(unquote(name) if equals else "", unquote(text)) for name, equals, text in items]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise TypeError(f"expected a mapping of names to values, not {type(value).__name__}")
    usable, faults = {}, []
    for position, (key, item) in enumerate(pairs, 1):
        name, content = env.text(key).strip().lower(), env.text(item).strip()
        if not name:
            faults.append(f"header number {position} is not of the form name=value")
        elif not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(content):
            faults.append(f"header number {position} holds a character that HTTP forbids")
        else:
            usable[name] = content
    if faults:
        raise env.PartlyUsableError("; ".join(faults), usable)
    return usable


def readable_file(text: str) -> Path:
    if "-----BEGIN" in text:  # It may be a private key, so it must not be quoted.
        raise ValueError("expected the path of a PEM file, not its contents")
    path = env.path(text)
    if not os.access(path, os.R_OK) or not path.is_file():
        raise ValueError(f"{path} is not a readable file")
    return path


def authorities(text: str) -> Path:
    import ssl

    path = readable_file(text)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise ValueError(f"{path} is not a PEM certificate ({one_line(error)})") from None
    return path


def client_certificate(text: str, key: Path | None) -> Path:
    import ssl

    path = readable_file(text)
    try:
        # The empty password refuses an encrypted key, where OpenSSL would prompt for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(path, key, password=lambda: "")
    except OSError as error:
        raise ValueError(
            f"{path} is not a PEM certificate, or lacks its unencrypted key ({one_line(error)})"
        ) from None
    return path
