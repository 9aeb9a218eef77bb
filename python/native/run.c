// A whole run on numpy's arrays in one call from Python, since each call through ctypes costs as much as a small model.
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cpython.h"
#include "tercel.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { MOST_COPIED_ELEMENTS = 8192 }; // a larger output is written straight into its array

// clang-format off
#define TERCEL_FUNCTIONS(X) \
  X(context_output) X(context_run) X(context_set_allocator) X(context_set_input) X(error_release) X(value_bytes) \
  X(value_data) X(value_kind) X(value_rank) X(value_release) X(value_shape) X(value_type) X(value_wrap)

// _native.py says what these are.
#define OBJECTS(X) \
  X(none) X(array_class) X(copy_array) X(empty_array) X(dtype_attribute) X(view_attribute) X(codes) X(dtypes) \
  X(from_value) X(raise_error)
// clang-format on

#define DECLARE_PYTHON(Result, name, ...) Result (*name)(__VA_ARGS__);
#define DECLARE_TERCEL(name) __typeof__(tercel_##name) *name;
#define DECLARE_OBJECT(name) PyObject *name;

static struct { PYTHON_FUNCTIONS(DECLARE_PYTHON) } python;

// One import of the package, with the library that it has chosen. It lasts as long as the process.
typedef struct Package {
  TERCEL_FUNCTIONS(DECLARE_TERCEL)
  OBJECTS(DECLARE_OBJECT)
} Package;

typedef struct Output {
  bool is_wanted;
  PyObject *array;
  tercel_value *value; // wraps the array
} Output;

typedef struct Run {
  const Package *package;
  tercel_context *context;
  PyThreadState *thread; // while the GIL is released
  size_t output_count;   // up to the last that is wanted
  Output *outputs;
} Run;

// ---- Arrays ----

// The view lasts as long as the capsule.
static const ArrayView *view_of(const Package *package, PyObject *array, PyObject **capsule) {
  *capsule = python.PyObject_GetAttr(array, package->view_attribute);
  return *capsule ? python.PyCapsule_GetPointer(*capsule, NULL) : NULL;
}

// 0 unless it is an array of numpy's own numbers in this machine's byte order.
static tercel_type plain_type_of(const Package *package, PyObject *object) {
  PyObject *class = python.PyObject_Type(object);
  PyObject *dtype = class == package->array_class ? python.PyObject_GetAttr(object, package->dtype_attribute) : NULL;
  PyObject *code = dtype ? python.PyDict_GetItem(package->codes, dtype) : NULL;
  python.Py_DecRef(dtype);
  python.Py_DecRef(class);
  return code ? (tercel_type)python.PyLong_AsSsize_t(code) : 0;
}

// Borrowed; NULL if the type is not plain.
static PyObject *plain_dtype_of(const Package *package, tercel_type type) {
  PyObject *code = python.PyLong_FromLongLong(type);
  PyObject *dtype = code ? python.PyDict_GetItem(package->dtypes, code) : NULL;
  python.Py_DecRef(code);
  return dtype;
}

static PyObject *create_array(const Package *package, PyObject *dtype, int rank, const int64_t *shape) {
  PyObject *sizes = python.PyTuple_New(rank);
  bool is_filled = sizes != NULL;
  for (int axis = 0; is_filled && axis < rank; axis++) {
    PyObject *size = python.PyLong_FromLongLong(shape[axis]);
    is_filled = size && !python.PyTuple_SetItem(sizes, axis, size);
  }
  PyObject *array = is_filled ? python.PyObject_CallFunctionObjArgs(package->empty_array, sizes, dtype, NULL) : NULL;
  python.Py_DecRef(sizes);
  return array;
}

// NULL if the array is not dense, or if the library refuses it.
static tercel_value *wrap_array(const Package *package, PyObject *array, tercel_type type) {
  PyObject *capsule;
  const ArrayView *view = view_of(package, array, &capsule);
  tercel_value *value = NULL;
  if (view && view->flags & ARRAY_IS_ROW_MAJOR && view->flags & ARRAY_IS_ALIGNED && view->rank <= ARRAY_MAX_RANK) {
    int64_t shape[ARRAY_MAX_RANK];
    for (int axis = 0; axis < view->rank; axis++) shape[axis] = view->shape[axis];
    package->error_release(package->value_wrap(NULL, type, view->rank, shape, view->data, &value));
  }
  if (!view) python.PyErr_Clear();
  python.Py_DecRef(capsule);
  return value;
}

static PyObject *call_with_address(PyObject *function, const void *address) {
  PyObject *number = python.PyLong_FromVoidPtr((void *)address);
  PyObject *result = number ? python.PyObject_CallFunctionObjArgs(function, number, NULL) : NULL;
  python.Py_DecRef(number);
  return result;
}

static PyObject *copy_value(const Package *package, const tercel_value *value) {
  PyObject *dtype = plain_dtype_of(package, package->value_type(value));
  if (!dtype || package->value_kind(value) != TERCEL_TENSOR) return call_with_address(package->from_value, value);
  PyObject *array = create_array(package, dtype, package->value_rank(value), package->value_shape(value));
  if (!array || !package->value_bytes(value)) return array;
  PyObject *capsule;
  const ArrayView *view = view_of(package, array, &capsule);
  if (view) memcpy(view->data, package->value_data(value), package->value_bytes(value));
  python.Py_DecRef(capsule);
  if (view) return array;
  python.Py_DecRef(array);
  return NULL;
}

// ---- Inputs ----

static bool set_input(const Run *run, PyObject *name, tercel_value *value) {
  intptr_t size;
  const char *text = python.PyUnicode_AsUTF8AndSize(name, &size);
  if (!text || strlen(text) != (size_t)size) return false;
  tercel_error *error = run->package->context_set_input(run->context, text, value);
  run->package->error_release(error);
  return !error;
}

// An array that is not dense is copied, and the feed keeps the copy.
static bool bind_input(const Run *run, PyObject *feed, PyObject *name, PyObject *array) {
  const Package *package = run->package;
  tercel_type type = plain_type_of(package, array);
  if (!type) return false;
  tercel_value *value = wrap_array(package, array, type);
  if (!value) {
    PyObject *copy = python.PyObject_CallFunctionObjArgs(package->copy_array, array, NULL);
    if (copy && !python.PyDict_SetItem(feed, name, copy)) value = wrap_array(package, copy, type);
    python.Py_DecRef(copy);
  }
  bool is_bound = value && set_input(run, name, value);
  package->value_release(value);
  return is_bound;
}

static void unbind_inputs(const Run *run, PyObject *feed, intptr_t count) {
  PyObject *name;
  for (intptr_t position = 0; count-- && python.PyDict_Next(feed, &position, &name, NULL);) set_input(run, name, NULL);
}

// Binds all or none.
static bool bind_inputs(const Run *run, PyObject *feed) {
  PyObject *name, *array;
  for (intptr_t position = 0, count = 0; python.PyDict_Next(feed, &position, &name, &array); count++) {
    if (bind_input(run, feed, name, array)) continue;
    python.PyErr_Clear();
    unbind_inputs(run, feed, count);
    return false;
  }
  return true;
}

// ---- Outputs ----

static bool is_large(int rank, const int64_t *shape) {
  double count = 1; // sizes that no tensor can have must not overflow
  for (int axis = 0; axis < rank; axis++) count *= (double)shape[axis];
  return count > MOST_COPIED_ELEMENTS;
}

static void clear_output(const Package *package, Output *output) {
  package->value_release(output->value);
  python.Py_DecRef(output->array);
  output->value = NULL;
  output->array = NULL;
}

// If this fails, the output stays unbound and is copied after the run.
static void prepare_output(const Package *package, Output *output, tercel_type type, int rank, const int64_t *shape) {
  clear_output(package, output);
  PyObject *dtype = plain_dtype_of(package, type);
  output->array = dtype ? create_array(package, dtype, rank, shape) : NULL;
  output->value = output->array ? wrap_array(package, output->array, type) : NULL;
  python.PyErr_Clear();
}

// Taking the GIL back in the middle of a run can take milliseconds, so the last run's shapes are tried first.
static void expect_output(const Run *run, size_t index) {
  const Package *package = run->package;
  const tercel_value *last = package->context_output(run->context, index);
  run->outputs[index].is_wanted = true;
  if (!last || package->value_kind(last) != TERCEL_TENSOR) return;
  int rank = package->value_rank(last);
  const int64_t *shape = package->value_shape(last);
  if (is_large(rank, shape)) prepare_output(package, &run->outputs[index], package->value_type(last), rank, shape);
}

static bool fits(const Package *package, const tercel_value *value, tercel_type type, int rank, const int64_t *shape) {
  return value && package->value_type(value) == type && package->value_rank(value) == rank &&
         !memcmp(package->value_shape(value), shape, (size_t)rank * sizeof *shape);
}

static tercel_value *place_output(void *user, size_t index, tercel_type type, int rank, const int64_t *shape) {
  Run *run = user;
  if (index >= run->output_count || !run->outputs[index].is_wanted || !is_large(rank, shape)) return NULL;
  Output *output = &run->outputs[index];
  if (fits(run->package, output->value, type, rank, shape)) return output->value;
  python.PyEval_RestoreThread(run->thread);
  prepare_output(run->package, output, type, rank, shape);
  run->thread = python.PyEval_SaveThread();
  return output->value;
}

// An output that is asked for twice is copied the second time.
static PyObject *take_output(const Run *run, size_t index) {
  Output *output = &run->outputs[index];
  const tercel_value *value = run->package->context_output(run->context, index);
  if (value != output->value || !output->array) return copy_value(run->package, value);
  PyObject *array = output->array;
  output->array = NULL;
  return array;
}

static size_t index_at(PyObject *indices, intptr_t position) {
  return (size_t)python.PyLong_AsSsize_t(python.PyList_GetItem(indices, position));
}

static PyObject *take_outputs(const Run *run, PyObject *indices) {
  intptr_t count = python.PyList_Size(indices);
  PyObject *results = python.PyList_New(count);
  for (intptr_t i = 0; results && i < count; i++) {
    PyObject *result = take_output(run, index_at(indices, i));
    if (result && !python.PyList_SetItem(results, i, result)) continue;
    python.Py_DecRef(results);
    return NULL;
  }
  return results;
}

// ---- A run ----

static PyObject *run_bound(Run *run, PyObject *indices) {
  const Package *package = run->package;
  intptr_t count = python.PyList_Size(indices);
  for (intptr_t i = 0; i < count; i++)
    if (index_at(indices, i) >= run->output_count) run->output_count = index_at(indices, i) + 1;
  run->outputs = calloc(run->output_count + 1, sizeof *run->outputs);
  if (!run->outputs) return python.PyErr_NoMemory();
  for (intptr_t i = 0; i < count; i++) expect_output(run, index_at(indices, i));

  package->context_set_allocator(run->context, place_output, run);
  run->thread = python.PyEval_SaveThread();
  tercel_error *error = package->context_run(run->context);
  python.PyEval_RestoreThread(run->thread);
  package->context_set_allocator(run->context, NULL, NULL);

  PyObject *results = error ? call_with_address(package->raise_error, error) : take_outputs(run, indices);
  for (size_t i = 0; i < run->output_count; i++) clear_output(package, &run->outputs[i]);
  free(run->outputs);
  return results;
}

static PyObject *run_on_arrays(PyObject *self, PyObject *const *arguments, intptr_t count) {
  (void)count;
  Run run = {.package = python.PyLong_AsVoidPtr(self), .context = python.PyLong_AsVoidPtr(arguments[0])};
  PyObject *feed = arguments[1], *indices = arguments[2];
  if (!bind_inputs(&run, feed)) {
    python.Py_IncRef(run.package->none);
    return run.package->none;
  }
  PyObject *results = run_bound(&run, indices);
  unbind_inputs(&run, feed, INTPTR_MAX);
  return results;
}

// ---- Loading ----

#define NAME_PYTHON(Result, name, ...) " " #name
#define NAME_TERCEL(name) " tercel_" #name
#define NAME_OBJECT(name) " " #name

EXPORT const char *tercel_python_needs(void) {
  return PYTHON_FUNCTIONS(NAME_PYTHON) TERCEL_FUNCTIONS(NAME_TERCEL) OBJECTS(NAME_OBJECT);
}

#define TAKE_PYTHON(Result, name, ...) python.name = (__typeof__(python.name))*addresses++;
#define TAKE_TERCEL(name) package->name = (__typeof__(package->name))*addresses++;
#define TAKE_OBJECT(name) python.Py_IncRef(package->name = *addresses++);

// Takes the addresses of what it needs, in that order, and makes the function that _native.py describes.
EXPORT PyObject *tercel_python_load(void *const *addresses) {
  static FastMethod method = {"run_on_arrays", run_on_arrays, METHOD_IS_FAST, NULL};
  PYTHON_FUNCTIONS(TAKE_PYTHON)
  Package *package = malloc(sizeof *package);
  if (!package) return python.PyErr_NoMemory();
  TERCEL_FUNCTIONS(TAKE_TERCEL)
  OBJECTS(TAKE_OBJECT)
  PyObject *self = python.PyLong_FromVoidPtr(package);
  PyObject *function = self ? python.PyCMethod_New((PyMethodDef *)&method, self, NULL, NULL) : NULL;
  python.Py_DecRef(self);
  return function;
}
