"""Sets up in spite of a bad limit, mends its variable, and prints what the SDK then reads."""

import os

from opentelemetry.sdk import environment_variables

from otel_infer import testing

with testing.capture():
    from opentelemetry.sdk.trace import SpanLimits
os.environ["OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"] = "7"
print(environment_variables.OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT, SpanLimits().max_span_attributes)
