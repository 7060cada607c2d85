"""The names of span attributes. No semantic convention covers operators, hence `infer.`."""

from typing import Final

SCOPE_NAME: Final = "otel_infer"

MODEL_NAME: Final = "infer.model.name"
RUNTIME_NAME: Final = "infer.runtime.name"
DETAILED: Final = "infer.detailed"
JOBS_DROPPED: Final = "infer.jobs.dropped"
DESTINATION: Final = "infer.destination"

BACKEND: Final = "infer.backend"
OPERATION_TYPE: Final = "infer.operation.type"
OPERATION_SIZE: Final = "infer.operation.size"
SIZE_UNKNOWN: Final = "infer.operation.size_unknown"
OPERATION_QUANTIZED: Final = "infer.operation.quantized"
OPERATION_TYPES: Final = "infer.operation.types"
OPERATION_SIZES: Final = "infer.operation.sizes"
INPUT_SHAPES: Final = "infer.input.shapes"
OUTPUT_SHAPES: Final = "infer.output.shapes"

EVENT_PREFIX: Final = "infer.event."
MEMORY_BEFORE: Final = "infer.memory.resident.before"
MEMORY_AFTER: Final = "infer.memory.resident.after"
JOBS_SKIPPED: Final = "infer.jobs.skipped"

TIME_KIND: Final = "infer.time.kind"
HOST_TIME: Final = "host"
LAUNCH_TIME: Final = "launch"
SYNCHRONIZED_TIME: Final = "synchronized"
DEVICE_TIME: Final = "device"
DEVICE_NS: Final = "infer.time.device_ns"
UNFINISHED: Final = "infer.time.unfinished"
CLIPPED: Final = "infer.time.clipped"
PLACED_AT_IMPORT: Final = "infer.time.placed_at_import"
PROFILED: Final = "infer.time.profiled"
ESTIMATED_START: Final = "infer.time.estimated_start"

ERROR_TYPE: Final = "error.type"
HOST_NAME: Final = "host.name"
SERVICE_NAME: Final = "service.name"
THREAD_ID: Final = "thread.id"
THREAD_NAME: Final = "thread.name"
