/* Defines the module `otel_infer._core._native`. */
#include "core.h"

static PyMethodDef functions[] = {
    {"encode_otlp", encode_otlp, METH_VARARGS, NULL},
    {"encode_run", (PyCFunction)(void (*)(void))encode_run, METH_FASTCALL, NULL},
    {"encode_chrome", encode_chrome, METH_VARARGS, NULL},
    {"retry_if_interrupted", retry_if_interrupted, METH_O, NULL},
    {"guards_hold", guards_hold, METH_O, NULL},
    {"is_large_run_open", is_large_run_open, METH_NOARGS, NULL},
    {"on_collection", (PyCFunction)(void (*)(void))on_collection, METH_FASTCALL, NULL},
#ifdef __linux__
    {"are_buffers_scarce", are_buffers_scarce, METH_NOARGS, NULL},
    {"catch_sigterm", catch_sigterm, METH_O, NULL},
    {"make_current", make_current, METH_O, NULL},
    {"describe_job", describe_job, METH_O, NULL},
    {"read_counters", read_counters, METH_O, NULL},
    {"thread_cpu", thread_cpu, METH_O, NULL},
    {"thread_ids", thread_ids, METH_NOARGS, NULL},
#endif
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "otel_infer._core._native",
    .m_size = -1,
    .m_methods = functions,
};

/* Only Linux has native hooks, and so the buffer that they write to. */
static int add_buffer(PyObject *module)
{
#ifdef __linux__
    PyObject *api = PyLong_FromVoidPtr((void *)&buffer_api);
    int failed = PyModule_AddObjectRef(module, "API", api) || PyModule_AddType(module, &BufferType);
    Py_XDECREF(api);
    return -failed;
#else
    (void)module;
    return 0;
#endif
}

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL)
        return NULL;
    if (PyModule_AddType(module, &RecorderType) < 0 || PyModule_AddType(module, &StopwatchType) < 0
        || PyModule_AddType(module, &RunCountersType) < 0 || PyModule_AddType(module, &JobSharesType) < 0
        || PyModule_AddType(module, &RunBaseType) < 0 || PyModule_AddType(module, &TracedFunctionType) < 0
        || PyModule_AddType(module, &BaselineBaseType) < 0 || PyModule_AddType(module, &StepBaseType) < 0
        || intern_run_names() < 0 || intern_function_names() < 0 || intern_step_names() < 0 || intern_stage_names() < 0
        || prepare_counters() < 0 || add_buffer(module) < 0 || PyModule_AddStringConstant(module, "NAME", "C core") < 0)
        Py_CLEAR(module);
    return module;
}
