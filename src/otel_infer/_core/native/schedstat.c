/* Keeps each thread's schedstat file open, since opening it takes tens of microseconds with cold caches.
 *
 * A program may close all its descriptors, and its own files then get our numbers. So a descriptor is
 * used or closed only if it is still the file that we opened.
 */
#include "core.h"

#ifdef __linux__
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_OPEN_FILES 48 /* Any further thread opens its file each time. */

typedef struct {
    _Atomic int is_taken;
    int descriptor;
    dev_t device;
    ino_t inode;
} OpenFile;

static OpenFile files[MAX_OPEN_FILES];
static pthread_key_t own_file;
static int has_key;

static int is_still_ours(const OpenFile *file)
{
    struct stat found;
    return fstat(file->descriptor, &found) == 0 && found.st_dev == file->device && found.st_ino == file->inode;
}

static void release(void *taken)
{
    OpenFile *file = taken;
    if (is_still_ours(file))
        close(file->descriptor);
    file->descriptor = -1;
    file->is_taken = 0;
}

/* They are the files of the parent's threads. */
static void release_all(void)
{
    for (OpenFile *file = files; file < files + MAX_OPEN_FILES; file++)
        if (file->is_taken)
            release(file);
    pthread_setspecific(own_file, NULL);
}

__attribute__((constructor)) static void prepare(void)
{
    has_key = pthread_key_create(&own_file, release) == 0 && pthread_atfork(NULL, NULL, release_all) == 0;
}

/* Keeps a descriptor for the calling thread, and returns whether there was room. */
static int keep(int descriptor)
{
    struct stat found;
    /* A program that has closed a standard stream expects its next file to take that place. */
    if (!has_key || descriptor <= STDERR_FILENO || fstat(descriptor, &found) < 0)
        return 0;
    for (OpenFile *file = files; file < files + MAX_OPEN_FILES; file++) {
        if (!file->is_taken && !atomic_exchange(&file->is_taken, 1)) {
            file->descriptor = descriptor, file->device = found.st_dev, file->inode = found.st_ino;
            if (pthread_setspecific(own_file, file) == 0)
                return 1;
            return file->is_taken = 0;
        }
    }
    return 0;
}

void read_own_schedstat(char *text, size_t room)
{
    OpenFile *file = has_key ? pthread_getspecific(own_file) : NULL;
    if (file != NULL && !is_still_ours(file)) {
        pthread_setspecific(own_file, NULL);
        file->is_taken = 0;
        file = NULL;
    }
    int descriptor = file != NULL ? file->descriptor : open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    ssize_t size = descriptor < 0 ? 0 : pread(descriptor, text, room - 1, 0);
    text[size > 0 ? size : 0] = '\0';
    if (file == NULL && descriptor >= 0 && !keep(descriptor))
        close(descriptor);
}
#endif
