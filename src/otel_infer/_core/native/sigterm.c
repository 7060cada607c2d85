/* Puts off SIGTERM's default action for a moment, so that what is queued can be sent.
 *
 * The kernel keeps the deadline, so nothing that the process is doing can hold its end up.
 */
#include "recorder.h"

#ifdef __linux__
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#define GRACE_SECONDS 1

static _Atomic int64_t deadline_ns; /* 0 until the signal comes */
static PyObject *finish;
static sem_t wakes_watcher;
static int has_watcher;

static int finish_here(void *Py_UNUSED(none))
{
    PyObject *result = PyObject_CallNoArgs(finish);
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

/* Sleeps until the signal comes, or is no longer caught. Python's main thread may be deep in a native call. */
static void *watch(void *Py_UNUSED(none))
{
    while (sem_wait(&wakes_watcher) < 0) {
    }
    if (deadline_ns && Py_IsInitialized()) {
        (void)PyGILState_Ensure();
        if (finish_here(NULL) < 0)
            PyErr_Clear();
        /* The process is about to die, and freeing this thread's state would crash gevent. */
        (void)PyEval_SaveThread();
        for (;;)
            pause();
    }
    return NULL;
}

/* The program's signals must go to its own threads. */
static int start_watcher(void)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if ((has_watcher = pthread_create(&thread, NULL, watch, NULL) == 0))
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_watcher;
}

/* The disposition is the default again by now, so a second signal ends the process at once. */
static void on_sigterm(int number, siginfo_t *info, void *Py_UNUSED(context))
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    struct itimerspec once = {.it_value.tv_sec = GRACE_SECONDS};
    int timer, saved_errno = errno;
    /* A second signal comes here only if another library's handler passes it on. */
    if (deadline_ns || syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer)
        || syscall(SYS_timer_settime, timer, 0, &once, NULL)) {
        signal(number, SIG_DFL);
        raise(number);
    }
    deadline_ns = now_ns() + (int64_t)GRACE_SECONDS * 1000000000;
    /* A program that signals itself does not expect to go on. Should this block, the timer ends it. */
    if (info->si_code <= 0 && info->si_pid == getpid())
        Py_AddPendingCall(finish_here, NULL);
    sem_post(&wakes_watcher);
    errno = saved_errno;
}

static void stop_catching(void)
{
    struct sigaction now;
    if (sigaction(SIGTERM, NULL, &now) == 0 && now.sa_sigaction == on_sigterm)
        signal(SIGTERM, SIG_DFL);
    if (has_watcher)
        sem_post(&wakes_watcher);
    has_watcher = 0;
}

static void after_fork(void)
{
    deadline_ns = has_watcher = 0;
    sem_init(&wakes_watcher, 0, 0);
    stop_catching();
}

__attribute__((constructor)) static void prepare(void)
{
    sem_init(&wakes_watcher, 0, 0);
    pthread_atfork(NULL, NULL, after_fork);
}

PyObject *catch_sigterm(PyObject *Py_UNUSED(module), PyObject *given)
{
    struct sigaction now, ours = {.sa_sigaction = on_sigterm, .sa_flags = SA_SIGINFO | SA_RESETHAND | SA_RESTART | SA_ONSTACK};
    if (given == Py_None) {
        stop_catching();
    } else if (sigaction(SIGTERM, NULL, &now) == 0 && now.sa_handler == SIG_DFL && !deadline_ns
               && getpid() != 1 /* By default a container's first process ignores the signal. */
               && (has_watcher || start_watcher())) {
        Py_XSETREF(finish, Py_NewRef(given));
        sigaction(SIGTERM, &ours, NULL);
    }
    return PyLong_FromLongLong(deadline_ns);
}
#endif
