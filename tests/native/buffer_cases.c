/* Drives the buffer from native threads, with no Python in the process. Takes a case's name. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "buffer.h"

#define THREADS 6
#define PAIRS 5000
#define OUTERMOST OTEL_INFER_OUTERMOST

typedef struct {
    Contents contents;
    Entry *entries;
    uint32_t *jobs;
    char *failed;
    uint32_t noted;
} Read;

static _Atomic otel_infer_buffer shared;
static _Atomic int stop;
static _Atomic uint32_t written;

static int64_t fake_ns; /* the time, once a case has set it */

int clock_gettime(clockid_t clock, struct timespec *time)
{
    *time = (struct timespec){fake_ns / 1000000000, fake_ns % 1000000000};
    return fake_ns ? 0 : (int)syscall(SYS_clock_gettime, clock, time);
}

static Read close_and_read(otel_infer_buffer buffer)
{
    static Entry entries[1 << 18];
    static uint32_t jobs[1 << 18];
    static char failed[1 << 18];
    static Note notes[1 << 18];
    Read read = {buffer_close(buffer), entries, jobs, failed, 0};
    assert(read.contents.count <= 1 << 18);
    assert(buffer_read(read.contents, entries, jobs, failed, notes) == 0);
    for (uint32_t at = 0; at < read.contents.count; at++) {
        read.noted += notes[at].bytes != NULL;
        assert(!notes[at].bytes || (notes[at].size == 4 && !memcmp(notes[at].bytes, &jobs[at], 4)));
    }
    buffer_recycle(read.contents);
    for (int32_t at = 0; at < (int32_t)read.contents.count; at++) {
        Entry entry = entries[at];
        assert(entry.start <= entry.end && entry.parent < at);
        if (entry.parent != NO_PARENT) {
            Entry parent = entries[entry.parent];
            assert(parent.start <= entry.start);
        }
    }
    return read;
}

static void write_pair(otel_infer_buffer buffer, uint32_t job)
{
    otel_infer_mark outer = buffer_api.begin(buffer, job, OUTERMOST);
    buffer_api.end(buffer_api.begin(buffer, job + 1, outer), 1);
    buffer_api.note(buffer, outer, &job, sizeof job);
    buffer_api.end(outer, 0);
}

static void beside_threads(void *(*work)(void *), void (*meanwhile)(void))
{
    pthread_t threads[THREADS];
    for (int n = 0; n < THREADS; n++)
        assert(pthread_create(&threads[n], NULL, work, NULL) == 0);
    if (meanwhile)
        meanwhile();
    stop = 1;
    for (int n = 0; n < THREADS; n++)
        pthread_join(threads[n], NULL);
}

/* How many jobs the whole pool holds, which falls if a chunk is ever lost. */
static uint64_t capacity(void)
{
    otel_infer_buffer buffers[16];
    uint64_t count = 0;
    for (int n = 0; n < 16; n++) {
        buffers[n] = buffer_open();
        for (otel_infer_mark mark; (mark = buffer_api.begin(buffers[n], 0, OUTERMOST)) != OTEL_INFER_DROPPED; count++)
            buffer_api.end(mark, 0);
    }
    for (int n = 0; n < 16; n++)
        buffer_recycle(buffer_close(buffers[n]));
    return count;
}

static void *write_own_pairs(void *unused)
{
    for (int n = 0; n < PAIRS; n++)
        write_pair(shared, 2 * (uint32_t)gettid());
    return unused;
}

static void threads_lose_and_cross_nothing(void)
{
    shared = buffer_open();
    beside_threads(write_own_pairs, NULL);
    Read read = close_and_read(shared);
    assert(read.contents.count == 2 * THREADS * PAIRS && read.contents.dropped == 0);
    assert(read.noted == THREADS * PAIRS);
    for (uint32_t at = 0; at < read.contents.count; at++) {
        int inner = read.entries[at].parent != NO_PARENT;
        assert(read.jobs[at] == 2 * read.entries[at].thread + inner && read.failed[at] == inner);
    }
}

static uint32_t job_of(otel_infer_buffer buffer)
{
    return 2 * (uint32_t)(buffer >> 32);
}

static void *write_until_stopped(void *unused)
{
    while (!stop) {
        otel_infer_buffer buffer = shared;
        for (int n = 0; n < 20; n++)
            write_pair(buffer, job_of(buffer));
        uint32_t job = job_of(buffer), notes[] = {job, job};
        otel_infer_ended_job ended[] = {{1, 2, job, sizeof job}, {2, 3, job, 0}, {3, 4, job, sizeof job}};
        buffer_api.add(buffer, ended, 3, notes);
        written++;
    }
    return unused;
}

static void keep_replacing(void)
{
    for (uint32_t round = 0, seen = 0; round < 1000 || seen < 50000; round++) {
        otel_infer_buffer buffer = shared = buffer_open();
        usleep(round % 50);
        Read read = close_and_read(buffer);
        for (uint32_t at = 0; at < read.contents.count; at++)
            assert(read.jobs[at] / 2 == job_of(buffer) / 2);
        seen += read.contents.count;
    }
}

static void late_writers_reach_no_other_run_and_leak_nothing(void)
{
    beside_threads(write_until_stopped, keep_replacing);
    assert(capacity() * sizeof(Entry) == 16384 * (4096 - 40));
}

static void a_long_loop_leaves_room_for_what_follows(void)
{
    otel_infer_buffer buffer = buffer_open();
    otel_infer_mark loop = buffer_api.begin(buffer, 7, OUTERMOST);
    for (int n = 0; n < 200000; n++) {
        otel_infer_mark body = buffer_api.begin(buffer, 8, loop);
        buffer_api.end(buffer_api.begin(buffer, 9, body), 0);
        buffer_api.end(body, 0);
    }
    buffer_api.end(loop, 0);
    for (int n = 0; n < 50000; n++)
        write_pair(buffer, 10);
    Read read = close_and_read(buffer);
    assert(read.contents.count + read.contents.dropped == 500001);
    for (uint32_t at = read.contents.count - 50000; at < read.contents.count; at++)
        assert(read.jobs[at] == 10);
}

/* Returns how many jobs a throttled buffer holds of a loop, in which each takes at least so long. */
static uint32_t kept_of_a_loop(int64_t each_ns)
{
    otel_infer_buffer buffer = buffer_open();
    buffer_throttle(buffer);
    otel_infer_mark loop = buffer_api.begin(buffer, 7, OUTERMOST);
    for (int n = 0; n < 20000; n++)
        buffer_api.end(buffer_api.begin(buffer, 8, loop), 0), fake_ns += each_ns;
    buffer_api.end(loop, 0);
    Contents contents = close_and_read(buffer).contents;
    assert(contents.count + contents.dropped == 20001 && !contents.lacks_outermost);
    return contents.count;
}

static void a_throttled_buffer_drops_only_tiny_jobs(void)
{
    fake_ns = 1;
    assert(kept_of_a_loop(1900) == 32 * 169 && kept_of_a_loop(2100) == 20001);
}

static void *write_nested(void *parent)
{
    buffer_api.end(buffer_api.begin(shared, 2, *(otel_infer_mark *)parent), 0);
    return NULL;
}

static void a_throttled_buffer_takes_a_few_jobs_from_each_of_many_threads(void)
{
    fake_ns = 1;
    buffer_throttle(shared = buffer_open());
    otel_infer_mark outer = buffer_api.begin(shared, 1, OUTERMOST);
    for (int n = 0; n < 48; n++) {
        pthread_t thread;
        assert(pthread_create(&thread, NULL, write_nested, &outer) == 0 && pthread_join(thread, NULL) == 0);
    }
    buffer_api.end(outer, 0);
    assert(close_and_read(shared).contents.count == 49);
}

static void memory_is_reused_and_open_buffers_are_bounded(void)
{
    otel_infer_mark first = 0;
    for (int n = 0; n < 100000; n++) {
        otel_infer_buffer buffer = buffer_open();
        otel_infer_mark mark = buffer_api.begin(buffer, 1, OUTERMOST);
        buffer_api.end(mark, 0);
        assert(mark == (first = n ? first : mark) && close_and_read(buffer).contents.count == 1);
    }
    int opened = 0;
    while (buffer_open())
        opened++;
    assert(opened == 8192);
}

static void *end_elsewhere(void *mark)
{
    assert(buffer_api.begin(shared, 2, *(otel_infer_mark *)mark) != OTEL_INFER_DROPPED);
    buffer_api.end(*(otel_infer_mark *)mark, 1);
    return NULL;
}

static void odd_use_does_no_harm(void)
{
    assert(buffer_api.begin(0, 1, OUTERMOST) == OTEL_INFER_DROPPED);
    assert(buffer_api.begin(UINT64_MAX, 1, OUTERMOST) == OTEL_INFER_DROPPED);
    buffer_api.end(OTEL_INFER_DROPPED, 0);
    otel_infer_mark mark = buffer_api.begin(shared = buffer_open(), 1, OUTERMOST);
    pthread_t other;
    pthread_create(&other, NULL, end_elsewhere, &mark);
    pthread_join(other, NULL);
    otel_infer_mark open = buffer_api.begin(shared, 3, UINT32_MAX);
    Read read = close_and_read(shared);
    assert(read.contents.count == 3 && read.failed[0] && read.jobs[1] == 3);
    assert(read.entries[1].end == read.contents.closed_at);
    assert(read.failed[1] == JOB_LEFT_OPEN && read.entries[1].parent == NO_PARENT);
    assert(read.entries[2].parent == 0);
    otel_infer_buffer next = buffer_open();
    write_pair(next, 4);
    buffer_api.end(open, 1);
    read = close_and_read(next);
    assert(read.contents.count == 2 && !read.failed[0]);
}

/* Each job's id is one more than its parent's, which any of the threads may have begun. */
static _Atomic uint64_t latest;

static void *nest_in_others_jobs(void *unused)
{
    for (int n = 0; n < PAIRS; n++) {
        uint64_t above = n % 50 ? latest : 0;
        uint32_t job = (uint32_t)(above >> 32) + 1;
        otel_infer_mark mark = buffer_api.begin(shared, job, (otel_infer_mark)above);
        latest = (uint64_t)job << 32 | mark;
        if (n % 7 == 0)
            sched_yield();
        buffer_api.end(mark, job % 2);
    }
    return unused;
}

static void a_parent_on_another_thread_is_read_before_its_child(void)
{
    shared = buffer_open();
    beside_threads(nest_in_others_jobs, NULL);
    Read read = close_and_read(shared);
    uint32_t crossings = 0;
    assert(read.contents.count == THREADS * PAIRS);
    for (uint32_t at = 0; at < read.contents.count; at++) {
        int32_t parent = read.entries[at].parent;
        assert(read.jobs[at] == (parent == NO_PARENT ? 1 : read.jobs[parent] + 1));
        assert(read.failed[at] == (char)(read.jobs[at] % 2));
        crossings += parent != NO_PARENT && read.entries[parent].thread != read.entries[at].thread;
    }
    assert(crossings > 0);
}

static void *register_the_same_jobs(void *unused)
{
    static _Atomic uint32_t ids[PAIRS];
    for (int n = 0; n < PAIRS; n++) {
        char name[16];
        sprintf(name, "%d", n);
        uint32_t id = buffer_api.register_job(name, NULL, NULL, 0), before = atomic_exchange(&ids[n], id);
        assert((before == 0 || before == id) && strcmp(registered_job(id)->bytes, name) == 0);
    }
    return unused;
}

static void threads_that_register_a_job_get_one_id(void)
{
    beside_threads(register_the_same_jobs, NULL);
}

static void keep_forking(void)
{
    for (int n = 0; n < 20; n++) {
        otel_infer_buffer buffer = shared = buffer_open();
        write_pair(buffer, 0);
        for (uint32_t before = written; written == before;)
            usleep(10);
        pid_t child = fork();
        if (child == 0) {
            close_and_read(buffer);
            write_pair(buffer = buffer_open(), 0);
            Read read = close_and_read(buffer);
            _exit(!(read.contents.count == 2 && read.entries[0].thread == (uint32_t)getpid()));
        }
        int status;
        assert(waitpid(child, &status, 0) == child && status == 0);
        close_and_read(buffer);
    }
}

static void a_child_forked_among_writers_can_write(void)
{
    beside_threads(write_until_stopped, keep_forking);
}

int main(int count, char **arguments)
{
#define CASE(name) if (count == 2 && strcmp(arguments[1], #name) == 0) return name(), 0;
    CASE(threads_lose_and_cross_nothing)
    CASE(late_writers_reach_no_other_run_and_leak_nothing)
    CASE(a_long_loop_leaves_room_for_what_follows)
    CASE(a_throttled_buffer_drops_only_tiny_jobs)
    CASE(a_throttled_buffer_takes_a_few_jobs_from_each_of_many_threads)
    CASE(memory_is_reused_and_open_buffers_are_bounded)
    CASE(odd_use_does_no_harm)
    CASE(a_parent_on_another_thread_is_read_before_its_child)
    CASE(threads_that_register_a_job_get_one_id)
    CASE(a_child_forked_among_writers_can_write)
    return 2;
}
