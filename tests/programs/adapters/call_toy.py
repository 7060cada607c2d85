"""Calls a model of the toy runtime, and knows nothing of otel-infer."""

import toyrt

print(toyrt.Model()(4))
