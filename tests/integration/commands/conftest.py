import pytest

from otel_infer._tools.cli.profile import profile as command


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def profile(capsys):
    """`otel-infer profile` in this process, since a runtime's import and trial take seconds.

    It makes one warm-up and two measured runs unless told otherwise, and returns what it prints.
    """

    def call(*arguments):
        command(["--runs=2", "--warmup=1", *map(str, arguments)], standalone_mode=False)
        printed = capsys.readouterr()
        return printed.out + printed.err

    return call
