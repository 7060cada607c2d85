/* The jobs' baseline: the share of an ordinary run that is each job's own time.
 *
 * Shares, unlike times, hold when the machine's speed shifts, and one odd run can move them only
 * a little. A run comes from a recorder, where a job is known by its name, or from a buffer.
 */
#include "recorder.h"

#define WINDOW_RUNS 8
#define MAX_SLOTS 32768              /* in one table, which is at most half full */
#define MAX_SLOTS_IN_ALL (1u << 20)  /* 16 MiB */
#define MAX_SUSPECTS 8
#define MIN_LISTED_SHARE 0.002f

typedef struct {
    uint64_t key; /* 0 if it is free */
    float share, in_this_run;
} Slot;

typedef struct {
    PyObject_HEAD
    Slot *slots;
    uint32_t capacity, used, runs;
    double outside, lead; /* the share that is in no job, and the part of that before the first */
} JobShares;

typedef struct {
    uint64_t key;
    int64_t start, end, self_time, covered_until;
    int32_t index, parent;
} Item;

/* The run itself is `items[-1]`, where NO_PARENT points. */
typedef struct {
    Item *items;
    Py_ssize_t count;
    int64_t lead;
} Timeline;

static uint32_t slots_in_all;

static Item *new_items(Py_ssize_t count)
{
    Item *items = PyMem_New(Item, count + 1);
    return items == NULL ? (Item *)PyErr_NoMemory() : items + 1;
}

static void free_items(Timeline run)
{
    if (run.items != NULL)
        PyMem_Free(run.items - 1);
}

static Item item_of(Entry entry, Py_ssize_t index, uint64_t key)
{
    return (Item){key << 1 | 1, entry.start, entry.end, 0, 0, (int32_t)index, entry.parent};
}

static int read_recorder(Recorder *recorder, Timeline *run)
{
    static PyObject *name_key;
    if (name_key == NULL && (name_key = PyUnicode_InternFromString("name")) == NULL)
        return -1;
    Py_ssize_t count = recorder->dropped || recorder->finished ? 0 : recorder->count;
    if ((run->items = new_items(count)) == NULL)
        return -1;
    for (; run->count < Py_MIN(count, PyList_GET_SIZE(recorder->jobs)); run->count++) {
        PyObject *name = PyObject_GetAttr(PyList_GET_ITEM(recorder->jobs, run->count), name_key);
        Py_hash_t hash = name == NULL ? -1 : PyObject_Hash(name);
        Py_XDECREF(name);
        if (hash == -1)
            return -1;
        run->items[run->count] = item_of(recorder->entries[run->count], run->count, (uint64_t)hash);
    }
    return 0;
}

#ifdef __linux__
static int read_buffer(Contents contents, Timeline *run)
{
    Py_ssize_t count = contents.lacks_outermost ? 0 : contents.count;
    uint32_t *ids = NULL;
    Entry *entries = count ? buffer_copy(contents, &ids, NULL) : NULL;
    if ((count && entries == NULL) || (run->items = new_items(count)) == NULL) {
        PyMem_Free(entries);
        return -1;
    }
    for (; run->count < count; run->count++)
        run->items[run->count] = item_of(entries[run->count], run->count, ids[run->count]);
    PyMem_Free(entries);
    return 0;
}
#endif

static int by_start(const void *one, const void *other)
{
    int64_t a = (*(Item *const *)one)->start, b = (*(Item *const *)other)->start;
    return (a > b) - (a < b);
}

/* Does what `self_times` in _model/records.py does. */
static int find_self_times(Timeline run, int64_t start, int64_t end)
{
    Item **order = PyMem_New(Item *, run.count);
    if (order == NULL)
        return PyErr_NoMemory(), -1;
    int sorted = 1;
    run.items[NO_PARENT] = (Item){.start = start, .end = end, .self_time = end - start, .covered_until = start};
    for (Py_ssize_t at = 0; at < run.count; at++) {
        Item *item = order[at] = &run.items[at];
        item->covered_until = item->start = Py_MIN(Py_MAX(item->start, start), end);
        item->end = Py_MIN(Py_MAX(item->end, item->start), end);
        item->self_time = item->end - item->start;
        sorted &= item[-1].start <= item->start;
    }
    if (!sorted)
        qsort(order, (size_t)run.count, sizeof *order, by_start);
    for (Py_ssize_t at = 0; at < run.count; at++) {
        Item *parent = &run.items[order[at]->parent];
        int64_t from = Py_MAX(order[at]->start, parent->covered_until);
        int64_t to = Py_MIN(order[at]->end, parent->end);
        if (to > from) {
            parent->self_time -= to - from;
            parent->covered_until = to;
        }
    }
    PyMem_Free(order);
    return 0;
}

/* Fills a timeline, which stays empty if drops have left gaps in it. Call `free_items` even if it fails. */
static int read_run(PyObject *source, int64_t start, int64_t end, Timeline *run)
{
    int failed = -1;
    if (Py_IS_TYPE(source, &RecorderType))
        failed = read_recorder((Recorder *)source, run);
#ifdef __linux__
    else if (Py_IS_TYPE(source, &BufferType))
        failed = read_buffer(buffer_contents(source), run);
#endif
    else
        PyErr_SetString(PyExc_TypeError, "expected a recorder or a buffer");
    if (end <= start)
        run->count = 0;
    run->lead = end - start;
    for (Py_ssize_t at = 0; at < run->count; at++)
        run->lead = Py_MIN(run->lead, Py_MAX(0, run->items[at].start - start));
    return failed ? -1 : find_self_times(*run, start, end);
}

static Slot *slot_for(Slot *slots, uint32_t capacity, uint64_t key)
{
    uint32_t at = (uint32_t)(key * 0x9E3779B97F4A7C15u >> 40);
    while (slots[at & (capacity - 1)].key && slots[at & (capacity - 1)].key != key)
        at++;
    return &slots[at & (capacity - 1)];
}

static void clear(JobShares *self)
{
    PyMem_Free(self->slots);
    slots_in_all -= self->capacity;
    self->slots = NULL;
    self->capacity = self->used = self->runs = 0;
}

static int grow(JobShares *self)
{
    uint32_t capacity = self->capacity ? 2 * self->capacity : 16;
    if (capacity > MAX_SLOTS || slots_in_all + capacity - self->capacity > MAX_SLOTS_IN_ALL)
        return 0;
    Slot *slots = PyMem_Calloc(capacity, sizeof(Slot));
    if (slots == NULL)
        return 0;
    for (uint32_t at = 0; at < self->capacity; at++)
        if (self->slots[at].key)
            *slot_for(slots, capacity, self->slots[at].key) = self->slots[at];
    PyMem_Free(self->slots);
    slots_in_all += capacity - self->capacity;
    self->slots = slots;
    self->capacity = capacity;
    return 1;
}

/* Adds a run to the moving averages. A full table starts again, so that names which never come back do
 * not fill it for good. */
static void fold(JobShares *self, Timeline run, double duration)
{
    for (Py_ssize_t at = 0; at < run.count; at++) {
        if (2 * self->used >= self->capacity && !grow(self)) {
            clear(self);
            return;
        }
        Slot *slot = slot_for(self->slots, self->capacity, run.items[at].key);
        self->used += !slot->key;
        slot->key = run.items[at].key;
        slot->in_this_run += (float)((double)run.items[at].self_time / duration);
    }
    self->runs += self->runs < WINDOW_RUNS;
    float weight = 1.0f / (float)self->runs;
    self->outside += ((double)run.items[NO_PARENT].self_time / duration - self->outside) * weight;
    self->lead += ((double)run.lead / duration - self->lead) * weight;
    for (Slot *slot = self->slots; slot < self->slots + self->capacity; slot++) {
        slot->share += (slot->in_this_run - slot->share) * weight;
        slot->share = slot->share < 1e-12f ? 0 : slot->share; /* Denormal numbers are slow. */
        slot->in_this_run = 0;
    }
}

int learn_shares(PyObject *shares, PyObject *source, int64_t start, int64_t end, int is_chosen)
{
    JobShares *self = (JobShares *)shares;
    if (!is_chosen && self->runs >= WINDOW_RUNS)
        return 0;
    Timeline run = {NULL, 0, 0};
    int failed = read_run(source, start, end, &run);
    if (!failed && run.count)
        fold(self, run, (double)(end - start));
    free_items(run);
    return failed;
}

static PyObject *JobShares_fold(PyObject *self, PyObject *args)
{
    PyObject *source;
    long long start, end;
    int failed = !PyArg_ParseTuple(args, "OLL", &source, &start, &end) || learn_shares(self, source, start, end, 1);
    return failed ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    Item longest;
    int64_t self_time;
    double share, excess;
} Total;

static int by_key(const void *one, const void *other)
{
    uint64_t a = ((const Item *)one)->key, b = ((const Item *)other)->key;
    return (a > b) - (a < b);
}

static int by_excess(const void *one, const void *other)
{
    double a = ((const Total *)one)->excess, b = ((const Total *)other)->excess;
    return (a < b) - (a > b);
}

/* Adds up each job's entries, and sorts by the excess over its share of `typical`. Returns how many. */
static Py_ssize_t find_totals(JobShares *self, Timeline run, double typical, Total *totals)
{
    Py_ssize_t count = 0;
    double absent = 0;
    for (uint32_t at = 0; at < self->capacity; at++)
        absent += self->slots[at].share;
    qsort(run.items, (size_t)run.count, sizeof(Item), by_key);
    for (Item *item = run.items; item < run.items + run.count; item++) {
        if (item == run.items || item->key != item[-1].key) {
            Slot *slot = slot_for(self->slots, self->capacity, item->key);
            totals[count++] = (Total){*item, 0, slot->key ? slot->share : -1, 0};
            absent -= slot->share;
        }
        Total *total = &totals[count - 1];
        total->self_time += item->self_time;
        if (item->self_time > total->longest.self_time)
            total->longest = *item;
    }
    for (Total *total = totals; total < totals + count; total++) {
        if (total->share < 0) /* A new job may stand in for those that did not run. */
            total->share = Py_MAX(absent, 0);
        total->excess = (double)total->self_time - total->share * typical;
    }
    qsort(totals, (size_t)count, sizeof(Total), by_excess);
    return count;
}

static PyObject *build_comparison(JobShares *self, Timeline run, double typical)
{
    Total *totals = PyMem_New(Total, run.count);
    if (totals == NULL)
        return PyErr_NoMemory();
    double outside = self->outside, lead = self->lead;
    Py_ssize_t count = find_totals(self, run, typical, totals);
    PyObject *suspects = PyList_New(Py_MIN(count, MAX_SUSPECTS));
    for (Py_ssize_t at = 0; suspects != NULL && at < PyList_GET_SIZE(suspects); at++) {
        Item item = totals[at].longest;
        PyObject *suspect = Py_BuildValue("LdiKLL", (long long)totals[at].self_time, totals[at].share,
                                          (int)item.index, (unsigned long long)(item.key >> 1),
                                          (long long)item.start, (long long)item.end);
        if (suspect == NULL)
            Py_CLEAR(suspects);
        else
            PyList_SET_ITEM(suspects, at, suspect);
    }
    PyMem_Free(totals);
    return Py_BuildValue("(Ld)(Ld)N", (long long)run.items[NO_PARENT].self_time, outside, (long long)run.lead, lead,
                         suspects);
}

static PyObject *JobShares_compare(JobShares *self, PyObject *args)
{
    PyObject *source, *result = NULL;
    long long start, end;
    double typical;
    Timeline run = {NULL, 0, 0};
    if (PyArg_ParseTuple(args, "OLLd", &source, &start, &end, &typical) && !read_run(source, start, end, &run))
        result = run.count && self->runs ? build_comparison(self, run, typical) : Py_NewRef(Py_None);
    free_items(run);
    return result;
}

static PyObject *JobShares_largest(JobShares *self, PyObject *Py_UNUSED(none))
{
    PyObject *found = PyDict_New();
    for (uint32_t at = 0; found != NULL && at < self->capacity; at++) {
        Slot slot = self->slots[at];
        if (slot.share < MIN_LISTED_SHARE)
            continue;
        PyObject *key = PyLong_FromUnsignedLongLong(slot.key >> 1), *share = PyFloat_FromDouble(slot.share);
        if (key == NULL || share == NULL || PyDict_SetItem(found, key, share) < 0)
            Py_CLEAR(found);
        Py_XDECREF(key);
        Py_XDECREF(share);
    }
    return Py_BuildValue("ddN", self->outside, self->lead, found);
}

static void JobShares_dealloc(JobShares *self)
{
    clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"fold", JobShares_fold, METH_VARARGS, NULL},
    {"compare", (PyCFunction)JobShares_compare, METH_VARARGS, NULL},
    {"largest", (PyCFunction)JobShares_largest, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject JobSharesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.JobShares",
    .tp_basicsize = sizeof(JobShares),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)JobShares_dealloc,
    .tp_methods = methods,
};
