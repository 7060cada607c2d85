"""Two tests, of which the first leaves a file in the current folder."""

from pathlib import Path


def test_untidy():
    Path("stray.json").touch()


def test_tidy():
    pass
