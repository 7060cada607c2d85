"""Other packages' adapters, sound and broken, and the suite that checks an adapter."""

import sys
import textwrap

import pytest

import otel_infer as oi
from otel_infer import testing
from otel_infer._adapters.registry import registry
from support.processes import cli
from support.spans import tree

RUNTIME = """
    class Model:
        def __call__(self, x):
            return 1 / x
"""
ADAPTER = """
    import otel_infer as oi
    from otel_infer import adapters
    from toyrt import Model

    JOB = oi.Job("invert")

    def accepts(target):
        return isinstance(target, Model)

    def instrument(host, model, options):
        traced = adapters.TracedModel(host, options.name or "toy", "toyrt")

        class Traced(Model):
            def __call__(self, x):
                with traced.run() as run, run.job(JOB):
                    return Model.__call__(self, x)

        model.__class__ = Traced

    def uninstrument(model):
        model.__class__ = Model

    def instrument_all(host):
        Model.__init__ = lambda model: instrument(host, model, adapters.Options())
        return lambda: delattr(Model, "__init__")
"""
PROGRAM = "import toyrt; print(toyrt.Model()(4))"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the runtime and its adapter, with one piece of the adapter's text replaced."""

    def write(old="", new="", entry="toyrt = toy_adapter"):
        (tmp_path / "toyrt.py").write_text(textwrap.dedent(RUNTIME))
        assert old in ADAPTER
        (tmp_path / "toy_adapter.py").write_text(textwrap.dedent(ADAPTER.replace(old, new, 1)))
        (info := tmp_path / "toy-2.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: toy\nVersion: 2.0\n")
        (info / "entry_points.txt").write_text(f"[otel_infer.adapters]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        registry.cache_clear()
        return __import__("toyrt")

    yield write
    registry.cache_clear()
    for name in ("toyrt", "toy_adapter"):
        sys.modules.pop(name, None)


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


def test_a_python_adapter_conforms_and_is_used_with_no_code(install, http):
    install()
    assert failed_checks() == ""
    cli("run", "--otlp-endpoint", http.endpoint, "--", sys.executable, "-c", PROGRAM)
    assert tree(http.spans) == ["infer toy", "  invert"]


CALL = "return Model.__call__(self, x)"


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        (CALL, f"{CALL} + 1", "outputs_are_unchanged"),
        (", run.job(JOB)", "", "jobs_lie_within"),
        (CALL, f"{CALL} if x else [][0]", "a_failure_reaches"),
        ("job(JOB)", "job(oi.Job(str(__import__('threading').get_ident())))", "threads_keep"),
        ("model.__class__ = Traced", "if type(model) is Model: model.__class__ = Traced", "again"),
        ("model.__class__ = Model", "pass", "uninstrument"),
        ("TracedModel(host", "TracedModel(unsuppressed(host)", "switched_off"),
    ],
)
def test_the_suite_catches_each_kind_of_fault(install, old, new, check):
    install(old, new)
    __import__("toy_adapter").unsuppressed = ignoring_suppression
    assert check in failed_checks()


def ignoring_suppression(host):
    from dataclasses import replace

    return replace(host, route=host.route.__self__._current_route)


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("import otel_infer as oi", "import nothing_like_it", "be loaded: No module named"),
        ("import otel_infer as oi", "raise SystemExit('bye')", "be loaded: bye"),
        ("def uninstrument", "def undo", "be loaded: it lacks uninstrument"),
        ("return isinstance(target, Model)", "1 / 0", "check an object: division by zero"),
    ],
)
def test_an_unusable_adapter_warns_once_and_hides_no_other(
    install, captured, caplog, old, new, warning
):
    toyrt = install(old, new)
    for _ in range(2):
        with pytest.raises(TypeError, match=r"cannot instrument a Model: .* objects of toyrt"):
            captured.telemetry.instrument(toyrt.Model())
    (said,) = caplog.messages
    assert said.startswith(f"the adapter toy_adapter could not {warning}")


def test_an_adapter_that_fails_to_instrument_leaves_the_model_working(install, captured, caplog):
    toyrt = install("traced = adapters", "1 / 0; traced = adapters")
    assert captured.telemetry.instrument(toyrt.Model())(4) == 0.25
    assert "could not instrument an object: division by zero" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("import otel_infer as oi", "raise SystemExit(3)", "could not be loaded"),
        ("Model.__init__ = ", "1 / 0; x = ", "could not instrument its runtime"),
    ],
)
def test_a_broken_adapter_lets_a_program_run(install, tmp_path, old, new, warning):
    install(old, new)
    result = cli("run", "--chrome-trace", tmp_path / "t.json", "--", sys.executable, "-c", PROGRAM)
    assert (result.stdout, warning in result.stderr) == ("0.25\n", True)


@pytest.mark.once
def test_doctor_names_a_broken_adapter(install):
    install("import otel_infer as oi", "import nothing_like_it")
    said = cli("doctor", check=False, env={"OTEL_INFER_NATIVE_HOOKS": "false"}).stdout
    assert "has an adapter from toy 2.0, which is broken: No module named" in said


def test_an_adapter_is_not_imported_before_its_runtime_is(install):
    install(entry="another_runtime = toy_adapter")
    with pytest.raises(TypeError), oi.configure() as telemetry:
        telemetry.instrument(object())
    assert "toy_adapter" not in sys.modules


def test_a_malformed_entry_point_costs_only_a_warning(install, caplog):
    install(entry="no equals sign")
    assert "torch" in [entry.runtime for entry in registry()]
    assert "cannot be listed" in caplog.text
