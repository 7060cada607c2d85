/* The jobs that native code has registered. It knows nothing of Python, and takes no lock.
 *
 * Equal descriptions share an id, so a model that is loaded again and again takes no more room.
 * None is ever freed, since a run that is still to be read may refer to it.
 */
#include "buffer.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define MOST_JOBS 65536
#define PLACES (2 * MOST_JOBS)
#define MOST_BYTES (32u << 20)

static _Atomic(const Description *) places[PLACES];
static _Atomic size_t jobs_kept, bytes_kept;

/* Returns the length so far. With no `to`, it only measures. */
static size_t put(char *to, size_t at, const void *bytes, size_t count)
{
    if (to != NULL)
        memcpy(to + at, bytes, count);
    return at + count;
}

static size_t put_text(char *to, size_t at, const char *text)
{
    text = text == NULL ? "" : text;
    return put(to, at, text, strlen(text) + 1);
}

static size_t pack(char *to, const char *name, const char *backend,
                   const otel_infer_operation *operations, uint32_t count)
{
    size_t at = put_text(to, put_text(to, 0, name), backend);
    for (uint32_t n = 0; operations != NULL && n < count; n++) {
        char quantized = operations[n].quantized != 0;
        at = put_text(to, at, operations[n].type);
        at = put(to, put(to, at, &operations[n].size, sizeof(uint64_t)), &quantized, 1);
    }
    return at;
}

uint32_t register_job(const char *name, const char *backend, const otel_infer_operation *operations,
                      uint32_t count)
{
    size_t length = pack(NULL, name, backend, operations, count);
    Description *made = length < MOST_BYTES ? malloc(sizeof *made + length) : NULL;
    if (made == NULL)
        return OTEL_INFER_UNREGISTERED;
    made->length = pack(made->bytes, name, backend, operations, count);
    uint32_t hash = 2166136261u, id = OTEL_INFER_UNREGISTERED;
    for (size_t at = 0; at < length; at++)
        hash = (hash ^ (unsigned char)made->bytes[at]) * 16777619u;
    for (uint32_t place = hash % PLACES; !id; place = (place + 1) % PLACES) {
        const Description *known = places[place];
        if (known == NULL && (jobs_kept >= MOST_JOBS || bytes_kept + length > MOST_BYTES))
            break;
        if (known == NULL && atomic_compare_exchange_strong(&places[place], &known, made)) {
            jobs_kept++;
            bytes_kept += length;
            return place + 1;
        }
        if (known->length == length && memcmp(known->bytes, made->bytes, length) == 0)
            id = place + 1;
    }
    free(made);
    return id;
}

const Description *registered_job(uint32_t id)
{
    return id == OTEL_INFER_UNREGISTERED || id > PLACES ? NULL : places[id - 1];
}
