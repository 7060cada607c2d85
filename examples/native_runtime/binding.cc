// The runtime as a Python module. pybind11 or nanobind would serve as well.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <otel_infer.h>

#include <cstring>
#include <string>

#include "runtime.h"

namespace {

Perceptron *model_in(PyObject *capsule) {
    return static_cast<Perceptron *>(PyCapsule_GetPointer(capsule, "model"));
}

PyObject *load(PyObject *, PyObject *) {
    return PyCapsule_New(new Perceptron, "model", [](PyObject *freed) { delete model_in(freed); });
}

PyObject *connect(PyObject *, PyObject *args) {
    PyObject *capsule;
    unsigned long long table;
    if (!PyArg_ParseTuple(args, "OK", &capsule, &table) || !model_in(capsule)) return nullptr;
    if (!otel_infer_connect(table)) Py_RETURN_FALSE;
    model_in(capsule)->register_jobs();
    Py_RETURN_TRUE;
}

PyObject *run(PyObject *, PyObject *args) {
    PyObject *capsule;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Oy#", &capsule, &bytes, &size) || !model_in(capsule)) return nullptr;
    Perceptron *model = model_in(capsule);
    std::vector<float> values(size / sizeof(float));
    std::memcpy(values.data(), bytes, values.size() * sizeof(float));
    std::string problem;
    Py_BEGIN_ALLOW_THREADS
    try {
        values = model->run(std::move(values));
    } catch (const std::exception &error) {
        problem = error.what();
    }
    Py_END_ALLOW_THREADS
    if (!problem.empty()) return PyErr_Format(PyExc_ValueError, "%s", problem.c_str());
    return PyBytes_FromStringAndSize(reinterpret_cast<char *>(values.data()), values.size() * sizeof(float));
}

PyMethodDef functions[] = {
    {"load", load, METH_NOARGS, nullptr},
    {"connect", connect, METH_VARARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
