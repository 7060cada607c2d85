/* The reader's side of a run's buffer. otel_infer.h is the writers'. */
#ifndef OTEL_INFER_BUFFER_H
#define OTEL_INFER_BUFFER_H

#include <stddef.h>

#include "otel_infer.h"

/* The layout of ENTRY in _model/records.py. */
typedef struct {
    int64_t start;
    int64_t end;
    int32_t parent;
    uint32_t thread;
} Entry;

#define NO_PARENT (-1)

/* What a buffer held when it was closed. */
typedef struct {
    uint32_t newest_chunk, newest_notes;
    uint32_t count;
    uint32_t dropped;
    int lacks_outermost; /* If not, each dropped job's time is still within one that it holds. */
    int64_t closed_at;
} Contents;

/* A job's note, which points into the buffer. `bytes` is NULL if the job has none. */
typedef struct {
    const char *bytes;
    uint32_t size;
} Note;

enum { JOB_ENDED, JOB_FAILED, JOB_LEFT_OPEN };

/* A registered job: its name and backend, then each operation's type, size and whether it is quantized. */
typedef struct {
    size_t length;
    char bytes[];
} Description;

extern const otel_infer_api buffer_api;

uint32_t register_job(const char *name, const char *backend, const otel_infer_operation *operations,
                      uint32_t count);
const Description *registered_job(uint32_t id); /* NULL if there is none */

/* Opens a buffer, or returns 0 if too many are open. */
otel_infer_buffer buffer_open(void);
/* Has a new buffer drop nested jobs once thousands have come, if recording them slows the run much. */
void buffer_throttle(otel_infer_buffer buffer);
/* Sets what `otel_infer_current` gives the calling thread, and returns what it gave before. */
otel_infer_buffer buffer_make_current(otel_infer_buffer buffer);
/* Closes a buffer, even while writers are at work. Call it once, and later `buffer_recycle`. */
Contents buffer_close(otel_infer_buffer buffer);
/* Fills `count` items of each array, parents first, with the system's ids of the threads.
 * A job that is still open ends where the buffer was closed. `notes` may be NULL.
 * Returns -1 for want of memory. */
int buffer_read(Contents contents, Entry *entries, uint32_t *jobs, char *outcomes, Note *notes);
void buffer_recycle(Contents contents);
/* Whether so much of the pool is in use that no buffer should wait to be read. */
int buffers_are_scarce(void);

#endif
