/* How a native hook writes a run's jobs. It needs neither Python nor the GIL, and takes no lock.
 *
 * The table is in the capsule named below. Within one version it only grows at its end, so a hook
 * checks that `version` is its own and that `size` is at least that of the table it knows.
 */
#ifndef OTEL_INFER_H
#define OTEL_INFER_H

#include <stdint.h>

#define OTEL_INFER_API_CAPSULE "otel_infer._core._native.API"
#define OTEL_INFER_API_VERSION 1u

/* Names one run's buffer. Once the run has ended, writing to it does nothing. */
typedef uint64_t otel_infer_buffer;

/* Names one execution of a job, from `begin` until `end`. */
typedef uint32_t otel_infer_mark;

#define OTEL_INFER_OUTERMOST 0u /* as a parent: the run itself */
#define OTEL_INFER_DROPPED 1u   /* there was no room; the jobs within it are dropped too */

typedef struct {
    uint32_t version;
    uint32_t size;
    /* `job` is the hook's own id for it. `parent` is a job that the calling thread has open. */
    otel_infer_mark (*begin)(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent);
    /* Call it once for each `begin`, from any thread, even after the run has ended. */
    void (*end)(otel_infer_mark mark, int failed);
} otel_infer_api;

#endif
