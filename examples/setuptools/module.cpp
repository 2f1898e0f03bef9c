#include <Python.h>

#include "../app/scale.h"

static PyObject *scale(PyObject *, PyObject *buffer) {
  Py_buffer view;
  if (!PyArg_Parse(buffer, "w*", &view)) return nullptr;
  const int error = scale_on_gpu(static_cast<float *>(view.buf), view.len / sizeof(float));
  PyBuffer_Release(&view);
  return error ? PyErr_Format(PyExc_RuntimeError, "CUDA error %d", error) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"scale", scale, METH_O, "Scales an array of float32 in place."}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "scaling", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_scaling() { return PyModule_Create(&definition); }
