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
  X(value_create) X(value_data) X(value_item) X(value_kind) X(value_rank) X(value_release) X(value_set_string) \
  X(value_shape) X(value_string) X(value_type) X(value_wrap)

// _native.py says what these are.
#define OBJECTS(X) \
  X(none) X(array_class) X(copy_array) X(empty_array) X(dtype_attribute) X(view_attribute) X(codes) X(dtypes) \
  X(from_value) X(raise_error) X(object_dtype) X(dense_objects)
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
  tercel_value *value; // wraps the array, or an alias of it
} Output;

typedef struct Run {
  const Package *package;
  tercel_context *context;
  PyThreadState *thread; // while the GIL is released
  size_t output_count;   // up to the last that is wanted
  Output *outputs;
  PyObject *make_output;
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

static PyObject *create_array(PyObject *make, PyObject *dtype, int rank, const int64_t *shape) {
  PyObject *sizes = python.PyTuple_New(rank);
  bool is_filled = sizes != NULL;
  for (int axis = 0; is_filled && axis < rank; axis++) {
    PyObject *size = python.PyLong_FromLongLong(shape[axis]);
    is_filled = size && !python.PyTuple_SetItem(sizes, axis, size);
  }
  PyObject *array = is_filled ? python.PyObject_CallFunctionObjArgs(make, sizes, dtype, NULL) : NULL;
  python.Py_DecRef(sizes);
  return array;
}

static bool read_dense_shape(const ArrayView *view, int64_t shape[ARRAY_MAX_RANK]) {
  if (!view || !(view->flags & ARRAY_IS_ROW_MAJOR) || !(view->flags & ARRAY_IS_ALIGNED) || view->rank > ARRAY_MAX_RANK)
    return false;
  for (int axis = 0; axis < view->rank; axis++) shape[axis] = view->shape[axis];
  return true;
}

static size_t element_count(int rank, const int64_t *shape) {
  size_t count = 1;
  for (int axis = 0; axis < rank; axis++) count *= (size_t)shape[axis];
  return count;
}

// NULL if the array is not dense, or if the library refuses it.
static tercel_value *wrap_array(const Package *package, PyObject *array, tercel_type type) {
  PyObject *capsule;
  const ArrayView *view = view_of(package, array, &capsule);
  tercel_value *value = NULL;
  int64_t shape[ARRAY_MAX_RANK];
  if (read_dense_shape(view, shape))
    package->error_release(package->value_wrap(NULL, type, view->rank, shape, view->data, &value));
  if (!view) python.PyErr_Clear();
  python.Py_DecRef(capsule);
  return value;
}

// ---- Strings and maps ----

// NULL unless it is an array of str.
static tercel_value *copy_strings_in(const Package *package, PyObject *object) {
  PyObject *array = python.PyObject_CallFunctionObjArgs(package->dense_objects, object, NULL), *capsule = NULL;
  const ArrayView *view = array && array != package->none ? view_of(package, array, &capsule) : NULL;
  tercel_value *value = NULL;
  int64_t shape[ARRAY_MAX_RANK];
  if (read_dense_shape(view, shape))
    package->error_release(package->value_create(NULL, TERCEL_STRING, view->rank, shape, &value));
  for (size_t i = 0, count = value ? element_count(view->rank, shape) : 0; value && i < count; i++) {
    intptr_t size;
    const char *text = python.PyUnicode_AsUTF8AndSize(((PyObject **)view->data)[i], &size);
    tercel_error *error = text ? package->value_set_string(value, i, text, (size_t)size) : NULL;
    if (!text || error) package->value_release(value), value = NULL;
    package->error_release(error);
  }
  python.Py_DecRef(capsule);
  python.Py_DecRef(array);
  return value;
}

static PyObject *string_at(const Package *package, const tercel_value *value, size_t index) {
  size_t size;
  const char *text = package->value_string(value, index, &size);
  return python.PyUnicode_DecodeUTF8(text, (intptr_t)size, "surrogateescape");
}

static bool copy_strings_out(const Package *package, PyObject **items, const tercel_value *value) {
  for (size_t i = 0, count = element_count(package->value_rank(value), package->value_shape(value)); i < count; i++) {
    PyObject *text = string_at(package, value, i);
    if (!text) return false;
    python.Py_DecRef(items[i]);
    items[i] = text;
  }
  return true;
}

static PyObject *list_keys(const Package *package, const tercel_value *keys) {
  intptr_t count = (intptr_t)package->value_shape(keys)[0];
  const int64_t *numbers = package->value_type(keys) == TERCEL_STRING ? NULL : package->value_data(keys);
  PyObject *list = python.PyList_New(count);
  for (intptr_t i = 0; list && i < count; i++) {
    PyObject *key = numbers ? python.PyLong_FromLongLong(numbers[i]) : string_at(package, keys, (size_t)i);
    if (!key || python.PyList_SetItem(list, i, key)) python.Py_DecRef(list), list = NULL;
  }
  return list;
}

static PyObject *zip_dict(PyObject *keys, const float *numbers) {
  PyObject *dict = python.PyDict_New();
  for (intptr_t i = 0, count = python.PyList_Size(keys); dict && i < count; i++) {
    PyObject *number = python.PyFloat_FromDouble(numbers[i]);
    if (!number || python.PyDict_SetItem(dict, python.PyList_GetItem(keys, i), number))
      python.Py_DecRef(dict), dict = NULL;
    python.Py_DecRef(number);
  }
  return dict;
}

// The maps of a sequence are ZipMap's, which share their keys and hold float32.
static PyObject *copy_maps_out(const Package *package, const tercel_value *maps) {
  intptr_t count = (intptr_t)package->value_shape(maps)[0];
  PyObject *keys = list_keys(package, package->value_item(package->value_item(maps, 0), 0));
  PyObject *list = keys ? python.PyList_New(count) : NULL;
  for (intptr_t i = 0; list && i < count; i++) {
    PyObject *dict = zip_dict(keys, package->value_data(package->value_item(package->value_item(maps, (size_t)i), 1)));
    if (!dict || python.PyList_SetItem(list, i, dict)) python.Py_DecRef(list), list = NULL;
  }
  python.Py_DecRef(keys);
  return list;
}

// ---- Any value ----

static PyObject *call_with_address(PyObject *function, const void *address) {
  PyObject *number = python.PyLong_FromVoidPtr((void *)address);
  PyObject *result = number ? python.PyObject_CallFunctionObjArgs(function, number, NULL) : NULL;
  python.Py_DecRef(number);
  return result;
}

static PyObject *copy_value(const Package *package, const tercel_value *value) {
  tercel_kind kind = package->value_kind(value);
  const tercel_value *first = kind == TERCEL_SEQUENCE ? package->value_item(value, 0) : NULL;
  if (first && package->value_kind(first) == TERCEL_MAP) return copy_maps_out(package, value);
  bool has_strings = package->value_type(value) == TERCEL_STRING;
  PyObject *dtype = has_strings ? package->object_dtype : plain_dtype_of(package, package->value_type(value));
  if (!dtype || kind != TERCEL_TENSOR) return call_with_address(package->from_value, value);
  PyObject *array = create_array(package->empty_array, dtype, package->value_rank(value), package->value_shape(value));
  if (!array || (!has_strings && !package->value_bytes(value))) return array;
  PyObject *capsule;
  const ArrayView *view = view_of(package, array, &capsule);
  if (view && !has_strings) memcpy(view->data, package->value_data(value), package->value_bytes(value));
  bool is_copied = view && (!has_strings || copy_strings_out(package, view->data, value));
  python.Py_DecRef(capsule);
  if (is_copied) return array;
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
  tercel_value *value = type ? wrap_array(package, array, type) : copy_strings_in(package, array);
  if (type && !value) {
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
static void prepare_output(const Run *run, Output *output, tercel_type type, int rank, const int64_t *shape) {
  const Package *package = run->package;
  clear_output(package, output);
  PyObject *dtype = plain_dtype_of(package, type);
  PyObject *made = dtype ? create_array(run->make_output, dtype, rank, shape) : NULL;
  if (made) {
    bool has_alias = !plain_type_of(package, made);
    python.Py_IncRef(output->array = has_alias ? python.PyList_GetItem(made, 0) : made);
    output->value = wrap_array(package, has_alias ? python.PyList_GetItem(made, 1) : made, type);
    python.Py_DecRef(made);
  }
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
  if (is_large(rank, shape)) prepare_output(run, &run->outputs[index], package->value_type(last), rank, shape);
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
  prepare_output(run, output, type, rank, shape);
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
  Run run = {.package = python.PyLong_AsVoidPtr(self),
             .context = python.PyLong_AsVoidPtr(arguments[0]),
             .make_output = arguments[3]};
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
