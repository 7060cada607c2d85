"""Makes users' text safe to encode and to print."""

import re

# An underscore within a word, as in most names, has no meaning.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold and protobuf refuses."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(error: BaseException) -> str:
    """The cause of an error, without the path that an OSError repeats."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split()) or type(error).__name__


def markdown_cell(text: str) -> str:
    """Text that stays text in a Markdown table."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def within_attribute_limit(text: str, *, keep_end: bool = False) -> str:
    """Tempo cuts an attribute at 2,048 bytes, wherever that falls."""
    encoded = encodable(text).encode()
    if len(encoded) > 2048:
        encoded = b"..." + encoded[-2045:] if keep_end else encoded[:2045] + b"..."
    return encoded.decode(errors="ignore")
