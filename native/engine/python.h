// The Python and NumPy headers, and what the engine's files share.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL headrace_engine_numpy
#ifndef HEADRACE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

namespace nb = nanobind;

namespace headrace {

// Deeper than any element that is not a cycle.
constexpr int kMaxNesting = 100;

inline nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

inline PyArrayObject* as_array(nb::handle object) {
    return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// An ndarray whose bytes are all there is to it.
inline bool is_plain_array(PyObject* object) {
    return PyArray_CheckExact(object) && PyDataType_ISLEGACY(PyArray_DESCR(as_array(object))) &&
           !PyDataType_REFCHK(PyArray_DESCR(as_array(object)));
}

inline npy_intp byte_count(PyArrayObject* array) {
    npy_intp bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis) bytes *= PyArray_DIM(array, axis);
    return bytes;
}

inline void append(nb::handle list, nb::handle item) {
    if (PyList_Append(list.ptr(), item.ptr()) < 0) throw nb::python_error();
}

// A contiguous one-dimensional array of `type`, converted if need be.
inline nb::object vector_of(nb::handle values, int type) {
    return checked(PyArray_FROMANY(values.ptr(), type, 1, 1, NPY_ARRAY_IN_ARRAY));
}

size_t size_of(PyObject* value);
nb::object snapshot(nb::object value, nb::handle copy_other);

void bind_calls(nb::module_& module);
void bind_columns(nb::module_& module);
void bind_keys(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_values(nb::module_& module);

}  // namespace headrace
