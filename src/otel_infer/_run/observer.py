"""The former home of `ExecutionObserver`."""

from otel_infer._run.run import ExecutionObserver as ExecutionObserver
