/* The header's functions, which are inline, as a library that a test can call. */
#include <otel_infer.h>
#include <stddef.h>

int connect_to(uintptr_t table) { return otel_infer_connect(table); }
otel_infer_buffer current(void) { return otel_infer_current(); }
void end(otel_infer_mark mark) { otel_infer_end(mark); }
void fail(otel_infer_mark mark) { otel_infer_fail(mark); }

otel_infer_mark begin(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent)
{
    return otel_infer_begin(buffer, job, parent);
}

uint32_t job(const char *name, const char *backend, const char *type, uint64_t size)
{
    otel_infer_operation operation = {type, size, 1};
    return otel_infer_register(name, backend, &operation, type != NULL);
}

/* A library that was built against a header whose table ended after `end`. */
typedef struct {
    uint32_t version, size;
    uint32_t (*begin)(uint64_t buffer, uint32_t job, uint32_t parent);
    void (*end)(uint32_t mark, int failed);
} older_table;

int write_as_of_old(const older_table *table, uint64_t buffer, uint32_t id)
{
    if (table->version != 1 || table->size < sizeof *table)
        return 0;
    table->end(table->begin(buffer, id, 0), 0);
    return 1;
}

/* Libraries that are already built rely on these. */
#define KEEPS(place, bytes) typedef char keeps_##bytes[(place) == (bytes) ? 1 : -1]
KEEPS(offsetof(otel_infer_operation, size), 8);
KEEPS(offsetof(otel_infer_operation, quantized), 16);
KEEPS(offsetof(otel_infer_api, current) + sizeof(otel_infer_operation), 48);
KEEPS(offsetof(otel_infer_api, register_job), 32);
