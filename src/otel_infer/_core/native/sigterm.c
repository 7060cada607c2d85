/* Puts off SIGTERM's default action for a moment, so that what is queued can be sent.
 *
 * The kernel keeps the deadline, so nothing that the process is doing can hold its end up.
 */
#include "recorder.h"

#ifdef __linux__
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#define GRACE_SECONDS 1

static _Atomic int64_t deadline_ns; /* 0 until the signal comes */
static PyObject *on_own_signal;

static int finish_here(void *Py_UNUSED(none))
{
    PyObject *result = PyObject_CallNoArgs(on_own_signal);
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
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
    errno = saved_errno;
}

static void stop_catching(void)
{
    struct sigaction now;
    if (sigaction(SIGTERM, NULL, &now) == 0 && now.sa_sigaction == on_sigterm)
        signal(SIGTERM, SIG_DFL);
}

static void after_fork(void)
{
    deadline_ns = 0;
    stop_catching();
}

PyObject *catch_sigterm(PyObject *Py_UNUSED(module), PyObject *finish)
{
    struct sigaction now, ours = {.sa_sigaction = on_sigterm, .sa_flags = SA_SIGINFO | SA_RESETHAND | SA_RESTART | SA_ONSTACK};
    if (finish == Py_None) {
        stop_catching();
    } else if (sigaction(SIGTERM, NULL, &now) == 0 && now.sa_handler == SIG_DFL && !deadline_ns
               && getpid() != 1) { /* By default a container's first process ignores the signal. */
        if (on_own_signal == NULL)
            pthread_atfork(NULL, NULL, after_fork);
        Py_XSETREF(on_own_signal, Py_NewRef(finish));
        sigaction(SIGTERM, &ours, NULL);
    }
    return PyLong_FromLongLong(deadline_ns);
}
#endif
