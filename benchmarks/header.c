/* Times jobs that native threads write through the header. Each thread times itself by its own
 * CPU clock, so that having more threads than cores does not count as cost. */
#include <otel_infer.h>
#include <pthread.h>
#include <time.h>

#define MOST_THREADS 8

typedef struct {
    otel_infer_buffer buffer;
    int jobs, only_clocks;
    pthread_barrier_t *together;
    int64_t spent;
} Work;

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *work(void *given)
{
    Work *own = given;
    uint32_t job = otel_infer_register("job", NULL, NULL, 0);
    volatile int64_t kept;
    pthread_barrier_wait(own->together);
    int64_t started = read_clock(CLOCK_THREAD_CPUTIME_ID);
    for (int n = 0; n < own->jobs; n++) {
        if (own->only_clocks) {
            kept = read_clock(CLOCK_MONOTONIC);
            kept = read_clock(CLOCK_MONOTONIC);
        } else {
            otel_infer_end(otel_infer_begin(own->buffer, job, OTEL_INFER_OUTERMOST));
        }
    }
    own->spent = read_clock(CLOCK_THREAD_CPUTIME_ID) - started;
    (void)kept;
    return NULL;
}

/* In nanoseconds a job. */
double time_jobs(uintptr_t table, otel_infer_buffer buffer, int threads, int jobs, int only_clocks)
{
    pthread_t ids[MOST_THREADS];
    Work each[MOST_THREADS];
    pthread_barrier_t together;
    double spent = 0;
    otel_infer_connect(table);
    pthread_barrier_init(&together, NULL, (unsigned)threads);
    for (int n = 0; n < threads; n++) {
        each[n] = (Work){buffer, jobs / threads, only_clocks, &together, 0};
        pthread_create(&ids[n], NULL, work, &each[n]);
    }
    for (int n = 0; n < threads; n++) {
        pthread_join(ids[n], NULL);
        spent += (double)each[n].spent;
    }
    pthread_barrier_destroy(&together);
    return spent / jobs;
}
