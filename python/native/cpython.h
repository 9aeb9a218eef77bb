// What the package uses of CPython's stable ABI for 3.10 and of numpy's array interface, so that it builds without
// their headers. tests/frontends/test_packaging.py checks this against them.
#ifndef TERCEL_PYTHON_CPYTHON_H
#define TERCEL_PYTHON_CPYTHON_H

#include <stdint.h>

typedef struct _object PyObject;
typedef struct _typeobject PyTypeObject;
typedef struct _ts PyThreadState;
typedef struct PyMethodDef PyMethodDef;

// clang-format off
#define PYTHON_FUNCTIONS(X) \
  X(void, Py_DecRef, PyObject *) \
  X(void, Py_IncRef, PyObject *) \
  X(void *, PyCapsule_GetPointer, PyObject *, const char *) \
  X(PyObject *, PyCMethod_New, PyMethodDef *, PyObject *, PyObject *, PyTypeObject *) \
  X(PyObject *, PyDict_GetItem, PyObject *, PyObject *) \
  X(PyObject *, PyDict_New, void) \
  X(int, PyDict_Next, PyObject *, intptr_t *, PyObject **, PyObject **) \
  X(int, PyDict_SetItem, PyObject *, PyObject *, PyObject *) \
  X(void, PyErr_Clear, void) \
  X(PyObject *, PyErr_NoMemory, void) \
  X(void, PyEval_RestoreThread, PyThreadState *) \
  X(PyThreadState *, PyEval_SaveThread, void) \
  X(PyObject *, PyFloat_FromDouble, double) \
  X(PyObject *, PyList_GetItem, PyObject *, intptr_t) \
  X(PyObject *, PyList_New, intptr_t) \
  X(int, PyList_SetItem, PyObject *, intptr_t, PyObject *) \
  X(intptr_t, PyList_Size, PyObject *) \
  X(intptr_t, PyLong_AsSsize_t, PyObject *) \
  X(void *, PyLong_AsVoidPtr, PyObject *) \
  X(PyObject *, PyLong_FromLongLong, long long) \
  X(PyObject *, PyLong_FromVoidPtr, void *) \
  X(PyObject *, PyObject_CallFunctionObjArgs, PyObject *, ...) \
  X(PyObject *, PyObject_GetAttr, PyObject *, PyObject *) \
  X(PyObject *, PyObject_Type, PyObject *) \
  X(PyObject *, PyTuple_New, intptr_t) \
  X(int, PyTuple_SetItem, PyObject *, intptr_t, PyObject *) \
  X(const char *, PyUnicode_AsUTF8AndSize, PyObject *, intptr_t *) \
  X(PyObject *, PyUnicode_DecodeUTF8, const char *, intptr_t, const char *)
// clang-format on

// PyMethodDef, with the flag METH_FASTCALL.
typedef struct FastMethod {
  const char *name;
  PyObject *(*call)(PyObject *self, PyObject *const *arguments, intptr_t count);
  int flags;
  const char *documentation;
} FastMethod;

enum { METHOD_IS_FAST = 0x80 };

// PyArrayInterface, which the capsule `__array_struct__` holds.
typedef struct ArrayView {
  int two, rank;
  char kind;
  int item_size, flags;
  intptr_t *shape, *strides;
  void *data;
  PyObject *description;
} ArrayView;

enum { ARRAY_IS_ROW_MAJOR = 0x1, ARRAY_IS_ALIGNED = 0x100, ARRAY_MAX_RANK = 64 };

#endif
