/* Reads the process's other threads and the kernel's files for _verdict/sampler.py, keeping the GIL. */
#include "recorder.h"

#ifdef __linux__
#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#define MAX_FILE_BYTES (1 << 20)

/* Reads a small file. It keeps the GIL, which a busy thread would not give back for 5 ms. */
static void read_text(const char *path, char *text, size_t room)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    size_t size = 0;
    for (ssize_t more; file >= 0 && (more = read(file, text + size, room - 1 - size)) > 0;)
        size += (size_t)more;
    if (file >= 0)
        close(file);
    text[size] = '\0';
}

PyObject *read_counters(PyObject *Py_UNUSED(module), PyObject *path)
{
    static char text[MAX_FILE_BYTES]; /* Only the pages that are used take memory. */
    const char *name = PyBytes_AsString(path);
    if (name == NULL)
        return NULL;
    read_text(name, text, sizeof text);
    return PyBytes_FromString(text);
}

/* os.listdir would give up the GIL for each entry. */
PyObject *thread_ids(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    PyObject *ids = PyList_New(0);
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; ids != NULL && folder != NULL && (entry = readdir(folder)) != NULL;) {
        if (entry->d_name[0] == '.')
            continue;
        PyObject *id = PyLong_FromLong(strtol(entry->d_name, NULL, 10));
        if (id == NULL || PyList_Append(ids, id) < 0)
            Py_CLEAR(ids);
        Py_XDECREF(id);
    }
    if (folder != NULL)
        closedir(folder);
    return ids;
}

static int64_t cpu_of_thread(long id)
{
    struct timespec time;
    /* Linux's id for its clock. pthread_getcpuclockid can crash on a dead thread. */
    int failed = clock_gettime((clockid_t)(~(unsigned long)id << 3 | 6), &time);
    return failed ? 0 : (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

PyObject *thread_cpu(PyObject *Py_UNUSED(module), PyObject *argument)
{
    long id = PyLong_AsLong(argument);
    if (id == -1 && PyErr_Occurred())
        return NULL;
    int64_t cpu = cpu_of_thread(id);
    return Py_BuildValue("LL", (long long)cpu, (long long)cpu_in_runs((unsigned long)id, cpu));
}
#endif
