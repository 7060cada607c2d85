/* The jobs that native code has registered. It knows nothing of Python, and takes no lock.
 *
 * Equal descriptions share an id, so a model that is loaded again and again takes no more room.
 * None is ever freed, since a run that is still to be read may refer to it.
 */
#include "buffer.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define MAX_JOBS 65536
#define TABLE_SIZE (2 * MAX_JOBS)
#define MAX_BYTES (32u << 20)

static _Atomic(const Description *) table[TABLE_SIZE];
static _Atomic size_t job_count, byte_count;

/* Appends bytes, and returns the length so far. With no `to`, it only measures. */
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
    Description *description = length < MAX_BYTES ? malloc(sizeof *description + length) : NULL;
    if (description == NULL)
        return OTEL_INFER_UNREGISTERED;
    description->length = pack(description->bytes, name, backend, operations, count);
    uint32_t hash = 2166136261u /* FNV-1a */, id = OTEL_INFER_UNREGISTERED;
    for (size_t at = 0; at < length; at++)
        hash = (hash ^ (unsigned char)description->bytes[at]) * 16777619u;
    for (uint32_t slot = hash % TABLE_SIZE; !id; slot = (slot + 1) % TABLE_SIZE) {
        const Description *known = table[slot];
        if (known == NULL && (job_count >= MAX_JOBS || byte_count + length > MAX_BYTES))
            break;
        if (known == NULL && atomic_compare_exchange_strong(&table[slot], &known, description)) {
            job_count++;
            byte_count += length;
            return slot + 1;
        }
        if (known->length == length && memcmp(known->bytes, description->bytes, length) == 0)
            id = slot + 1;
    }
    free(description);
    return id;
}

const Description *registered_job(uint32_t id)
{
    return id == OTEL_INFER_UNREGISTERED || id > TABLE_SIZE ? NULL : table[id - 1];
}
