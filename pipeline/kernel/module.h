// What the two files that face Python share.
#pragma once

#include <Python.h>

#include "kernel.h"

#define WITHOUT_GIL(statement) do { Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS } while (0)

// For PyArg_ParseTuple's "O&": finds the `const Variant *` that has a name.
int as_variant(PyObject *name, void *found);

PyObject *call_copy(PyObject *module, PyObject *arguments);
PyObject *call_blend(PyObject *module, PyObject *arguments);
PyObject *call_recolour(PyObject *module, PyObject *arguments);
PyObject *call_scale(PyObject *module, PyObject *arguments);
PyObject *call_to_rgb(PyObject *module, PyObject *arguments);
