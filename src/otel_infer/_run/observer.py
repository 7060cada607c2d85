"""What a user's observer is told."""

from otel_infer._model.jobs import Job
from otel_infer._model.records import Outcome
from otel_infer._run.run import Run


class ExecutionObserver:
    """Is told when runs and jobs begin and end, on the thread where they do.

    A job timed elsewhere gets `on_job_end` alone, perhaps later and from a worker.
    """

    def on_run_begin(self, run: Run) -> None:
        """The run's span is current."""

    def on_job_begin(self, run: Run, job: Job) -> None:
        """The job's clock starts after this returns."""

    def on_job_end(self, run: Run, job: Job, outcome: Outcome) -> None:
        """The job's clock has stopped."""

    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        """The run's clock has stopped, but its span still takes attributes."""
