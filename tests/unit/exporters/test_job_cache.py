"""The cache in which exporters keep what is constant about each job."""

import otel_infer as oi
from otel_infer._model.job_cache import JobCache


def test_prepared_jobs_are_bounded_by_their_size_and_not_their_number():
    calls = []
    prepared = JobCache(calls.append)
    shapes = [[oi.Job(f"{shape} {node}") for node in range(200)] for shape in range(100)]
    for jobs in shapes * 2:
        prepared.of(jobs)
    assert len(calls) == 20_000
    for _ in range(40):
        prepared.of([oi.Job("large", attributes={"text": "x" * 20_000}) for _ in range(200)])
    assert len(prepared) < 2000
