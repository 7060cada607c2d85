"""Other packages' adapters, sound and broken, and the suite that checks an adapter."""

import sys

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters.registry import registry
from otel_infer._auto.startup import sitecustomize
from support.toy_plugin import toy_installer


@pytest.fixture
def install(tmp_path, monkeypatch):
    with toy_installer(tmp_path, monkeypatch) as install:
        yield install


class Suite(testing.AdapterConformance):
    def make_model(self):
        return sys.modules["toyrt"].Model()

    def call(self, model):
        return model(4)

    def call_wrongly(self, model):
        return model(0)


def failed_checks():
    failed = []
    for name in (name for name in vars(testing.AdapterConformance) if name.startswith("test_")):
        try:
            getattr(Suite(), name)()
        except AssertionError:
            failed.append(name)
    return " ".join(failed)


def test_a_python_adapter_conforms(install):
    install()
    assert failed_checks() == ""


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("changes the output", "outputs_are_unchanged"),
        ("has no jobs", "jobs_lie_within"),
        ("changes the error", "a_failure_reaches"),
        ("mixes threads up", "threads_keep"),
        ("keeps the first settings", "again"),
        ("stays instrumented", "uninstrument"),
        ("ignores suppression", "switched_off"),
    ],
)
def test_the_suite_catches_each_kind_of_fault(install, fault, check):
    install(fault)
    assert check in failed_checks()


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("missing import", "be loaded: No module named"),
        ("exits", "be loaded: bye"),
        ("lacks a function", "be loaded: it lacks uninstrument"),
        ("accepts raises", "check an object: on purpose"),
    ],
)
def test_an_unusable_adapter_warns_once_and_hides_no_other(
    install, captured, caplog, fault, warning
):
    toyrt = install(fault)
    for _ in range(2):
        with pytest.raises(TypeError, match=r"cannot instrument a Model: .* objects of toyrt"):
            captured.telemetry.instrument(toyrt.Model())
    (message,) = caplog.messages
    assert message.startswith(f"the adapter toy_adapter could not {warning}")


def test_an_adapter_that_fails_to_instrument_leaves_the_model_working(install, captured, caplog):
    toyrt = install("instrument raises")
    assert captured.telemetry.instrument(toyrt.Model())(4) == 0.25
    assert "could not instrument an object: on purpose" in caplog.text


def test_an_adapter_is_not_imported_before_its_runtime_is(install):
    install(entry="another_runtime = toy_adapter")
    with pytest.raises(TypeError), oi.configure() as telemetry:
        telemetry.instrument(object())
    assert "toy_adapter" not in sys.modules


def test_a_malformed_entry_point_costs_only_a_warning(install, caplog):
    install(entry="no equals sign")
    assert "torch" in [entry.runtime for entry in registry()]
    assert "cannot be listed" in caplog.text


def test_start_up_knows_every_runtime():
    built_in = [entry.runtime for entry in registry() if entry.plugin is None]
    assert list(sitecustomize.OWN_RUNTIMES) == built_in
