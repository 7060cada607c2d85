/* How a native runtime that is loaded in a Python process tells otel-infer of its jobs.
 *
 * This header is all that the runtime needs: there is nothing to link, and no call needs Python or
 * the GIL, takes a lock, or can fail. Any thread may make any call. While nobody is tracing, each
 * is one branch. docs/own-runtime.md has an example.
 */
#ifndef OTEL_INFER_H
#define OTEL_INFER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Within one version the table only grows at its end, so a runtime need not be built again. */
#define OTEL_INFER_API_VERSION 1u

/* Where one run's jobs go, or 0 if nobody wants them. Once the run has ended, it takes no more. */
typedef uint64_t otel_infer_buffer;

/* One execution of a job, from its beginning until its end. */
typedef uint32_t otel_infer_mark;

#define OTEL_INFER_OUTERMOST 0u /* as a parent: the run itself */
#define OTEL_INFER_DROPPED 1u   /* a job that is not recorded, and neither are those within it */

#define OTEL_INFER_UNREGISTERED 0u
#define OTEL_INFER_SIZE_UNKNOWN UINT64_MAX
#define OTEL_INFER_LONGEST_NOTE 4000u /* bytes */

typedef struct {
    const char *type; /* such as "Conv2D" */
    uint64_t size;    /* the bytes of its inputs, weights included, and of its outputs */
    int quantized;
} otel_infer_operation;

typedef struct {
    int64_t start_ns, end_ns;
    uint32_t job, note_size;
} otel_infer_ended_job;

typedef struct {
    uint32_t version;
    uint32_t size;
    otel_infer_mark (*begin)(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent);
    void (*end)(otel_infer_mark mark, int failed);
    otel_infer_buffer (*current)(void);
    uint32_t (*register_job)(const char *name, const char *backend,
                             const otel_infer_operation *operations, uint32_t count);
    void (*note)(otel_infer_buffer buffer, otel_infer_mark mark, const void *bytes, uint32_t size);
    otel_infer_mark (*begin_at)(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent,
                                int64_t start_ns);
    void (*end_at)(otel_infer_mark mark, int failed, int64_t end_ns);
    void (*add)(otel_infer_buffer buffer, const otel_infer_ended_job *jobs, uint32_t count,
                const void *notes);
} otel_infer_api;

#if defined(__linux__) && defined(__GNUC__)
/* One for each shared library, however many of its files include this. */
extern const otel_infer_api *otel_infer_table;
__attribute__((weak, visibility("hidden"))) const otel_infer_api *otel_infer_table;
#define OTEL_INFER_TABLE() __atomic_load_n(&otel_infer_table, __ATOMIC_ACQUIRE)
#define OTEL_INFER_SET_TABLE(table) __atomic_store_n(&otel_infer_table, table, __ATOMIC_RELEASE)
#else /* otel-infer has no table on other systems, so every call is compiled away. */
#define OTEL_INFER_TABLE() ((const otel_infer_api *)0)
#define OTEL_INFER_SET_TABLE(table) ((void)(table))
#endif

/* Connects this library. Call it first, with the result of `otel_infer.adapters.c_table()`. Returns
 * 0, and leaves tracing off, if that is 0 or otel-infer is older than this header. */
static inline int otel_infer_connect(uintptr_t address)
{
    const otel_infer_api *table = (const otel_infer_api *)address;
    if (!table || table->version != OTEL_INFER_API_VERSION || table->size < sizeof *table)
        return 0;
    OTEL_INFER_SET_TABLE(table);
    return 1;
}

/* Registers a job and returns its id, the same for the same description. The texts are UTF-8, and
 * are copied. A null backend is "cpu", and a job with no operations has one of unknown size that is
 * named after it. Returns OTEL_INFER_UNREGISTERED if not connected, or if there is no room. */
static inline uint32_t otel_infer_register(const char *name, const char *backend,
                                           const otel_infer_operation *operations, uint32_t count)
{
    const otel_infer_api *table = OTEL_INFER_TABLE();
    return table ? table->register_job(name, backend, operations, count) : OTEL_INFER_UNREGISTERED;
}

/* Returns the buffer of the run that this thread is in. Hand it to the threads that do the work. */
static inline otel_infer_buffer otel_infer_current(void)
{
    const otel_infer_api *table = OTEL_INFER_TABLE();
    return table ? table->current() : 0;
}

/* Begins a job. `parent` is an open job of the same run, on any thread, or OTEL_INFER_OUTERMOST. */
static inline otel_infer_mark otel_infer_begin(otel_infer_buffer buffer, uint32_t job,
                                               otel_infer_mark parent)
{
    const otel_infer_api *table = buffer ? OTEL_INFER_TABLE() : 0;
    return table ? table->begin(buffer, job, parent) : OTEL_INFER_DROPPED;
}

/* Attaches bytes to an open job, such as the shapes of this execution, for the adapter to read.
 * They are copied. A note that is too long, or finds no room, is left out. */
static inline void otel_infer_note(otel_infer_buffer buffer, otel_infer_mark mark, const void *bytes,
                                   uint32_t size)
{
    const otel_infer_api *table = mark > OTEL_INFER_DROPPED ? OTEL_INFER_TABLE() : 0;
    if (table)
        table->note(buffer, mark, bytes, size);
}

static inline void otel_infer_close_(otel_infer_mark mark, int failed)
{
    const otel_infer_api *table = mark > OTEL_INFER_DROPPED ? OTEL_INFER_TABLE() : 0;
    if (table)
        table->end(mark, failed);
}

/* These two end a job. Call exactly one for each `otel_infer_begin`, even after the run has ended. */
static inline void otel_infer_end(otel_infer_mark mark)
{
    otel_infer_close_(mark, 0);
}

static inline void otel_infer_fail(otel_infer_mark mark)
{
    otel_infer_close_(mark, 1);
}

/* These two write a job afterwards, from times that the runtime has read from CLOCK_MONOTONIC. */
static inline otel_infer_mark otel_infer_begin_at(otel_infer_buffer buffer, uint32_t job,
                                                  otel_infer_mark parent, int64_t start_ns)
{
    const otel_infer_api *table = buffer ? OTEL_INFER_TABLE() : 0;
    return table ? table->begin_at(buffer, job, parent, start_ns) : OTEL_INFER_DROPPED;
}

static inline void otel_infer_end_at(otel_infer_mark mark, int64_t end_ns)
{
    const otel_infer_api *table = mark > OTEL_INFER_DROPPED ? OTEL_INFER_TABLE() : 0;
    if (table)
        table->end_at(mark, 0, end_ns);
}

/* Writes many outermost jobs that have ended, for less than it costs to write each. `notes` has
 * their notes end to end. */
static inline void otel_infer_add(otel_infer_buffer buffer, const otel_infer_ended_job *jobs,
                                  uint32_t count, const void *notes)
{
    const otel_infer_api *table = buffer ? OTEL_INFER_TABLE() : 0;
    if (table)
        table->add(buffer, jobs, count, notes);
}

#ifdef __cplusplus
}
#endif

#endif
