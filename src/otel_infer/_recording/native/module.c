#include "core.h"

static PyMethodDef functions[] = {
    {"encode_otlp", encode_otlp, METH_VARARGS, NULL},
    {"encode_chrome", encode_chrome, METH_VARARGS, NULL},
    {"skim_profile", skim_profile, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "otel_infer._recording._core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL)
        return NULL;
    if (PyModule_AddType(module, &RecorderType) < 0 || PyModule_AddType(module, &StopwatchType) < 0
        || PyModule_AddType(module, &BypassType) < 0
        || PyModule_AddStringConstant(module, "NAME", "C core") < 0) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
