/* The memory that native hooks write jobs into. It knows nothing of Python.
 *
 * A buffer is two lists of chunks from one fixed pool: its jobs, and their notes. Each chunk has one
 * writing thread. The pool is never unmapped, so a stale index can always be read; a pin, and then
 * a look at the chunk's owner, tell whether it can be trusted. With no lock, a fork can leave none held.
 */
#define _GNU_SOURCE
#include "buffer.h"
#include "clock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_BUFFERS 8192
#define MAX_CHUNKS 16384 /* 64 MiB, of which only what has been used is resident */
#define CHUNKS_PER_BUFFER 1536 /* in each list */
#define SLOTS 169 /* so that a chunk is a page */
/* A long loop must leave room for the jobs that come after it, and for other runs. */
#define FOR_NESTED_JOBS(limit) ((limit) / 4 * 3)
/* A throttled buffer takes a burst of nested jobs, and more only while they are worth their cost. */
#define BURST_CHUNKS 32
#define MIN_MEAN_JOB_NS 2000
#define LACKS_OUTERMOST (1u << 31) /* a flag beside the count of dropped jobs */
#define CACHE_LINE 64

#define LOAD(atomic) atomic_load_explicit(&(atomic), memory_order_acquire)
#define STORE(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_release)
/* A word whose high half is a generation, so that a stale compare-and-swap fails. */
#define TAGGED(generation, value) ((uint64_t)(uint32_t)(generation) << 32 | (value))
#define GENERATION(word) ((uint32_t)((word) >> 32))
#define VALUE(word) ((uint32_t)(word))

enum { JOBS, NOTES, LISTS };

typedef struct {
    int64_t start;
    _Atomic int64_t ended; /* 0 while open; then twice the time, plus 1 if it failed */
    uint32_t job;
    otel_infer_mark parent;
} Slot;

/* Its bytes follow it. */
typedef struct {
    otel_infer_mark mark;
    uint32_t size;
} NoteHeader;

typedef struct {
    _Alignas(4096) _Atomic uint32_t pins; /* its buffer's, and one for each open job */
    _Atomic uint32_t count;               /* of slots, or of the bytes of notes */
    _Atomic otel_infer_buffer owner;
    _Atomic uint32_t thread, list, older, position;
    uint32_t first_index, count_at_close; /* the reader's */
    union {
        Slot slots[SLOTS];
        char notes[SLOTS * sizeof(Slot)];
    };
} Chunk;

typedef struct {
    _Alignas(64) _Atomic uint64_t newest_chunk[LISTS];
    _Atomic uint64_t dropped;
    _Atomic int64_t throttled_since; /* 0 if it is not throttled */
    _Atomic uint32_t filled_chunks;
} Buffer;

/* Hands out indexes from 1, the last returned first, as its memory is the warmest. */
typedef struct {
    _Atomic uint64_t top;
    _Atomic uint32_t ever_used, in_use;
    _Atomic uint32_t below[MAX_CHUNKS + 1];
} Pool;

static Chunk chunks[MAX_CHUNKS + 1];
static Buffer buffers[MAX_BUFFERS + 1];
static Pool chunk_pool, buffer_pool;

typedef struct {
    uint32_t thread;
    uint32_t latest_chunk[LISTS]; /* which saves walking past the chunks that other threads are writing */
    otel_infer_buffer current;
} Writer;

static _Thread_local Writer this_writer;

/* Returns a free index, or 0 if all are in use. */
static uint32_t pool_get(Pool *pool, uint32_t capacity)
{
    if (atomic_fetch_add(&pool->in_use, 1) >= capacity) {
        atomic_fetch_sub(&pool->in_use, 1);
        return 0;
    }
    for (;;) { /* The count has reserved one, which is either returned or not yet used. */
        uint64_t top = LOAD(pool->top);
        uint32_t used = LOAD(pool->ever_used);
        if (VALUE(top)) {
            uint64_t next = TAGGED(GENERATION(top) + 1, LOAD(pool->below[VALUE(top)]));
            if (atomic_compare_exchange_weak(&pool->top, &top, next))
                return VALUE(top);
        } else if (used < capacity && atomic_compare_exchange_weak(&pool->ever_used, &used, used + 1)) {
            return used + 1;
        }
    }
}

static void pool_put(Pool *pool, uint32_t index)
{
    uint64_t top = LOAD(pool->top);
    do
        STORE(pool->below[index], VALUE(top));
    while (!atomic_compare_exchange_weak(&pool->top, &top, TAGGED(GENERATION(top) + 1, index)));
    atomic_fetch_sub(&pool->in_use, 1);
}

static void unpin(uint32_t index)
{
    if (atomic_fetch_sub(&chunks[index].pins, 1) == 1)
        pool_put(&chunk_pool, index);
}

/* Keeps a chunk from being reused. 0 if it is already back in the pool. */
static int pin(uint32_t index)
{
    uint32_t pins = LOAD(chunks[index].pins);
    while (pins && !atomic_compare_exchange_weak(&chunks[index].pins, &pins, pins + 1)) {
    }
    return pins != 0;
}

static int is_writers_chunk(const Writer *writer, uint32_t index, otel_infer_buffer buffer, uint32_t list)
{
    Chunk *chunk = &chunks[index];
    return LOAD(chunk->owner) == buffer && LOAD(chunk->thread) == writer->thread && LOAD(chunk->list) == list;
}

/* Pins and returns the writer's latest chunk in a list, if its count is at most `max_count`. Otherwise 0. */
static uint32_t current_chunk(const Writer *writer, otel_infer_buffer buffer, uint32_t list, uint32_t max_count)
{
    uint32_t index = writer->latest_chunk[list];
    if (!is_writers_chunk(writer, index, buffer, list))
        index = VALUE(LOAD(buffers[VALUE(buffer)].newest_chunk[list]));
    /* Counted, because the links of a buffer that has just been closed can lead anywhere. */
    for (int steps = 0; index && !is_writers_chunk(writer, index, buffer, list) && steps < CHUNKS_PER_BUFFER; steps++)
        index = LOAD(chunks[index].older);
    if (!index || !pin(index))
        return 0;
    if (is_writers_chunk(writer, index, buffer, list) && LOAD(chunks[index].count) <= max_count)
        return index;
    unpin(index);
    return 0;
}

/* Counts a chunk that nested jobs have filled, and says whether they come too fast to get another. */
static int is_over_rate(otel_infer_buffer buffer)
{
    Buffer *state = &buffers[VALUE(buffer)];
    int64_t since = LOAD(state->throttled_since), filled = since ? atomic_fetch_add(&state->filled_chunks, 1) + 1 : 0;
    return filled >= BURST_CHUNKS && now_ns() - since < filled * SLOTS * MIN_MEAN_JOB_NS;
}

/* Adds a chunk to a buffer's list, and returns it pinned. 0 if there is no room. */
static uint32_t new_chunk(const Writer *writer, otel_infer_buffer buffer, uint32_t list, int nested)
{
    if (nested && LOAD(chunk_pool.in_use) >= FOR_NESTED_JOBS(MAX_CHUNKS))
        return 0;
    uint32_t index = pool_get(&chunk_pool, MAX_CHUNKS);
    if (!index)
        return 0;
    Chunk *chunk = &chunks[index];
    /* Its memory is cold, and each pin would wait for one line of it. */
    for (size_t at = 0; at < sizeof *chunk; at += CACHE_LINE)
        __builtin_prefetch((char *)chunk + at, 1);
    STORE(chunk->count, 0);
    STORE(chunk->thread, writer->thread);
    STORE(chunk->list, list);
    STORE(chunk->owner, buffer);
    STORE(chunk->pins, 2);
    _Atomic uint64_t *head = &buffers[VALUE(buffer)].newest_chunk[list];
    for (uint64_t newest = LOAD(*head); GENERATION(newest) == GENERATION(buffer);) {
        uint32_t place = VALUE(newest) ? LOAD(chunks[VALUE(newest)].position) + 1 : 0;
        if (place >= (nested ? FOR_NESTED_JOBS(CHUNKS_PER_BUFFER) : CHUNKS_PER_BUFFER))
            break;
        STORE(chunk->position, place);
        STORE(chunk->older, VALUE(newest));
        if (atomic_compare_exchange_weak(head, &newest, TAGGED(GENERATION(buffer), index)))
            return index;
    }
    unpin(index);
    unpin(index);
    return 0;
}

/* Returns a pinned chunk for the calling thread to append to, or 0. */
static uint32_t writable_chunk(otel_infer_buffer buffer, uint32_t list, uint32_t max_count, int nested)
{
    Writer *writer = &this_writer;
    if (!writer->thread)
        writer->thread = (uint32_t)syscall(SYS_gettid);
    uint32_t index = current_chunk(writer, buffer, list, max_count);
    if (!index && nested && list == JOBS && is_writers_chunk(writer, writer->latest_chunk[list], buffer, list)
        && is_over_rate(buffer))
        return 0;
    if (index || (index = new_chunk(writer, buffer, list, nested)))
        writer->latest_chunk[list] = index;
    return index;
}

/* Counts a job that is not recorded. */
static otel_infer_mark drop(otel_infer_buffer buffer, otel_infer_mark parent)
{
    _Atomic uint64_t *count = &buffers[VALUE(buffer)].dropped;
    uint64_t before = LOAD(*count), flag = parent == OTEL_INFER_OUTERMOST ? LACKS_OUTERMOST : 0;
    while (GENERATION(before) == GENERATION(buffer) && (VALUE(before) + 1) % LACKS_OUTERMOST
           && !atomic_compare_exchange_weak(count, &before, (before + 1) | flag)) {
    }
    return OTEL_INFER_DROPPED;
}

#define CHUNK_OF(mark) ((mark) >> 8)
#define SLOT_OF(mark) ((mark) & 255)

/* Whether the mark is of a job in this buffer. */
static int is_in_buffer(otel_infer_buffer buffer, otel_infer_mark mark)
{
    uint32_t index = CHUNK_OF(mark);
    return index && index <= MAX_CHUNKS && LOAD(chunks[index].owner) == buffer && LOAD(chunks[index].list) == JOBS
           && SLOT_OF(mark) < LOAD(chunks[index].count);
}

static int is_open(otel_infer_buffer buffer)
{
    return VALUE(buffer) && VALUE(buffer) <= MAX_BUFFERS
           && GENERATION(LOAD(buffers[VALUE(buffer)].newest_chunk[JOBS])) == GENERATION(buffer);
}

/* A time of 0 is now, which is read last. */
static otel_infer_mark begin_at(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent, int64_t start_ns)
{
    if (!is_open(buffer))
        return OTEL_INFER_DROPPED;
    /* After one drop, the room that is left is for outermost jobs. */
    if (parent && VALUE(LOAD(buffers[VALUE(buffer)].dropped)))
        return drop(buffer, parent);
    uint32_t index = writable_chunk(buffer, JOBS, SLOTS - 1, parent != OTEL_INFER_OUTERMOST);
    if (!index)
        return drop(buffer, parent);
    uint32_t count = LOAD(chunks[index].count);
    int has_parent = is_in_buffer(buffer, parent);
    Slot *slot = &chunks[index].slots[count];
    slot->job = job;
    slot->parent = has_parent ? parent : OTEL_INFER_OUTERMOST;
    STORE(slot->ended, 0);
    slot->start = start_ns ? start_ns : now_ns();
    STORE(chunks[index].count, count + 1);
    return index << 8 | count;
}

static otel_infer_mark begin(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent)
{
    return begin_at(buffer, job, parent, 0);
}

static void end_at(otel_infer_mark mark, int failed, int64_t end_ns)
{
    if (CHUNK_OF(mark)) {
        STORE(chunks[CHUNK_OF(mark)].slots[SLOT_OF(mark)].ended, (end_ns ? end_ns : now_ns()) * 2 + (failed != 0));
        unpin(CHUNK_OF(mark));
    }
}

static void end(otel_infer_mark mark, int failed)
{
    end_at(mark, failed, 0);
}

/* Returns the highest count at which a chunk has room for a note of this size. */
static uint32_t max_count_for_note(uint32_t size)
{
    return (uint32_t)(sizeof chunks->notes - sizeof(NoteHeader)) - size;
}

static void append_note(Chunk *chunk, NoteHeader header, const void *bytes)
{
    uint32_t used = LOAD(chunk->count);
    memcpy(chunk->notes + used, &header, sizeof header);
    memcpy(chunk->notes + used + sizeof header, bytes, header.size);
    STORE(chunk->count, used + (uint32_t)sizeof header + header.size);
}

static void note(otel_infer_buffer buffer, otel_infer_mark mark, const void *bytes, uint32_t size)
{
    if (size > OTEL_INFER_LONGEST_NOTE || !is_in_buffer(buffer, mark))
        return;
    int nested = chunks[CHUNK_OF(mark)].slots[SLOT_OF(mark)].parent != OTEL_INFER_OUTERMOST;
    uint32_t index = writable_chunk(buffer, NOTES, max_count_for_note(size), nested);
    if (index) {
        append_note(&chunks[index], (NoteHeader){mark, size}, bytes);
        unpin(index);
    }
}

/* Returns the chunk that the caller has pinned, or if that is full or 0, what `writable_chunk` does. */
static uint32_t keep_or_renew(uint32_t pinned, otel_infer_buffer buffer, uint32_t list, uint32_t max_count)
{
    if (pinned && LOAD(chunks[pinned].count) <= max_count)
        return pinned;
    if (pinned)
        unpin(pinned);
    return writable_chunk(buffer, list, max_count, 0);
}

static void add(otel_infer_buffer buffer, const otel_infer_ended_job *jobs, uint32_t count, const void *notes)
{
    uint32_t of_jobs = 0, of_notes = 0;
    size_t note_at = 0;
    for (uint32_t at = 0; at < count && is_open(buffer); note_at += jobs[at++].note_size) {
        if (!(of_jobs = keep_or_renew(of_jobs, buffer, JOBS, SLOTS - 1))) {
            drop(buffer, OTEL_INFER_OUTERMOST);
            continue;
        }
        uint32_t used = LOAD(chunks[of_jobs].count), size = jobs[at].note_size;
        Slot *slot = &chunks[of_jobs].slots[used];
        slot->job = jobs[at].job, slot->parent = OTEL_INFER_OUTERMOST, slot->start = jobs[at].start_ns;
        STORE(slot->ended, jobs[at].end_ns * 2);
        STORE(chunks[of_jobs].count, used + 1);
        if (size && size <= OTEL_INFER_LONGEST_NOTE
            && (of_notes = keep_or_renew(of_notes, buffer, NOTES, max_count_for_note(size))))
            append_note(&chunks[of_notes], (NoteHeader){of_jobs << 8 | used, size}, (const char *)notes + note_at);
    }
    if (of_jobs)
        unpin(of_jobs);
    if (of_notes)
        unpin(of_notes);
}

static otel_infer_buffer current(void)
{
    return this_writer.current;
}

const otel_infer_api buffer_api = {
    OTEL_INFER_API_VERSION, sizeof(otel_infer_api), begin, end, current, register_job, note, begin_at, end_at, add,
};

otel_infer_buffer buffer_make_current(otel_infer_buffer buffer)
{
    otel_infer_buffer before = this_writer.current;
    this_writer.current = buffer;
    return before;
}

static void reset_thread_id(void)
{
    this_writer.thread = 0;
}

__attribute__((constructor)) static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, reset_thread_id);
}

otel_infer_buffer buffer_open(void)
{
    uint32_t index = pool_get(&buffer_pool, MAX_BUFFERS);
    return index ? TAGGED(GENERATION(LOAD(buffers[index].newest_chunk[JOBS])), index) : 0;
}

void buffer_throttle(otel_infer_buffer buffer)
{
    STORE(buffers[VALUE(buffer)].filled_chunks, 0);
    STORE(buffers[VALUE(buffer)].throttled_since, now_ns());
}

Contents buffer_close(otel_infer_buffer buffer)
{
    Buffer *state = &buffers[VALUE(buffer)];
    uint64_t renewed = TAGGED(GENERATION(buffer) + 1, 0);
    Contents contents = {.newest_notes = VALUE(atomic_exchange(&state->newest_chunk[NOTES], renewed))};
    /* The notes are counted first, so that each one's job is in a chunk that is counted too. */
    for (uint32_t at = contents.newest_notes; at; at = LOAD(chunks[at].older))
        chunks[at].count_at_close = LOAD(chunks[at].count);
    contents.newest_chunk = VALUE(atomic_exchange(&state->newest_chunk[JOBS], renewed));
    uint32_t dropped = VALUE(atomic_exchange(&state->dropped, renewed));
    contents.dropped = dropped % LACKS_OUTERMOST, contents.lacks_outermost = dropped >= LACKS_OUTERMOST;
    STORE(state->throttled_since, 0);
    pool_put(&buffer_pool, VALUE(buffer));
    /* Newest first, so that no job is counted without a parent that its own thread began. */
    for (uint32_t at = contents.newest_chunk; at; at = LOAD(chunks[at].older))
        contents.count += chunks[at].count_at_close = LOAD(chunks[at].count);
    contents.closed_at = now_ns();
    return contents;
}

static int32_t index_of(otel_infer_mark mark)
{
    Chunk *chunk = &chunks[CHUNK_OF(mark)];
    /* Another thread's job may have begun just after its chunk was counted. */
    int is_counted = mark != OTEL_INFER_OUTERMOST && SLOT_OF(mark) < chunk->count_at_close;
    return is_counted ? (int32_t)(chunk->first_index + SLOT_OF(mark)) : NO_PARENT;
}

/* Reorders the entries, since a parent on another thread can lie in a later chunk than its child. */
static int put_parents_first(uint32_t count, Entry *entries, uint32_t *jobs, char *outcomes, Note *notes)
{
    struct {
        Entry entry;
        Note note;
        uint32_t job;
        int32_t place, child;
        char outcome;
    } *old = calloc(count, sizeof *old);
    if (old == NULL)
        return -1;
    for (uint32_t at = 0; at < count; at++) {
        old[at].entry = entries[at], old[at].job = jobs[at], old[at].outcome = outcomes[at];
        old[at].place = old[at].child = -1;
        if (notes != NULL)
            old[at].note = notes[at];
    }
    for (int32_t next = 0, placed = 0; next < (int32_t)count; next++) {
        int32_t at = next;
        for (int32_t up; (up = old[at].entry.parent) != NO_PARENT && old[up].place < 0; at = up)
            old[up].child = at;
        for (; at >= 0 && old[at].place < 0; at = old[at].child, placed++) {
            int32_t parent = old[at].entry.parent;
            entries[placed] = old[at].entry, jobs[placed] = old[at].job, outcomes[placed] = old[at].outcome;
            entries[placed].parent = parent == NO_PARENT ? NO_PARENT : old[parent].place;
            old[at].place = placed;
            if (notes != NULL)
                notes[placed] = old[at].note;
        }
    }
    free(old);
    return 0;
}

static void read_notes(Contents contents, Note *notes)
{
    memset(notes, 0, contents.count * sizeof *notes);
    for (uint32_t at = contents.newest_notes; at; at = LOAD(chunks[at].older)) {
        NoteHeader header;
        for (size_t used = 0; used < chunks[at].count_at_close; used += sizeof header + header.size) {
            memcpy(&header, chunks[at].notes + used, sizeof header);
            uint32_t index = (uint32_t)index_of(header.mark);
            if (index < contents.count)
                notes[index] = (Note){chunks[at].notes + used + sizeof header, header.size};
        }
    }
}

int buffer_read(Contents contents, Entry *entries, uint32_t *jobs, char *outcomes, Note *notes)
{
    uint32_t before = contents.count;
    int in_order = 1;
    for (uint32_t at = contents.newest_chunk; at; at = LOAD(chunks[at].older))
        chunks[at].first_index = before -= chunks[at].count_at_close;
    for (uint32_t at = contents.newest_chunk; at; at = LOAD(chunks[at].older)) {
        Chunk *chunk = &chunks[at];
        for (uint32_t n = 0, index = chunk->first_index; n < chunk->count_at_close; n++, index++) {
            Slot *slot = &chunk->slots[n];
            int64_t ended = LOAD(slot->ended);
            int in_time = ended && ended / 2 <= contents.closed_at;
            entries[index] = (Entry){slot->start, in_time ? ended / 2 : contents.closed_at,
                                     index_of(slot->parent), LOAD(chunk->thread)};
            jobs[index] = slot->job;
            outcomes[index] = !in_time ? JOB_LEFT_OPEN : ended % 2 ? JOB_FAILED : JOB_ENDED;
            in_order &= entries[index].parent < (int32_t)index;
        }
    }
    if (notes != NULL)
        read_notes(contents, notes);
    return in_order ? 0 : put_parents_first(contents.count, entries, jobs, outcomes, notes);
}

static void recycle(uint32_t newest)
{
    for (uint32_t at = newest, older; at; at = older) {
        older = LOAD(chunks[at].older);
        unpin(at);
    }
}

void buffer_recycle(Contents contents)
{
    recycle(contents.newest_notes);
    recycle(contents.newest_chunk);
}

int buffers_are_scarce(void)
{
    return LOAD(chunk_pool.in_use) > MAX_CHUNKS / 2;
}
