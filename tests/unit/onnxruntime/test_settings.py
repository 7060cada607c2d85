"""The variable that switches the step hook off."""

import pytest

import otel_infer as oi


def test_a_switch_that_is_not_true_or_false_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_INFER_NATIVE_HOOKS", "off")
    with pytest.raises(oi.ConfigurationError, match="OTEL_INFER_NATIVE_HOOKS: expected true or"):
        oi.configure()
