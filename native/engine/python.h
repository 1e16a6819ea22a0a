// The Python and NumPy headers, and what the engine's files share.
#pragma once

#include <nanobind/nanobind.h>

#define PY_ARRAY_UNIQUE_SYMBOL headrace_engine_numpy
#ifndef HEADRACE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include "../common/numpy.h"

namespace nb = nanobind;

namespace headrace {

// Deeper than any element that is not a cycle.
constexpr int kMaxNesting = 100;

// Of the capsule that is the base of an array in shared memory.
constexpr const char* kLeaseName = "headrace.lease";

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

inline bool is_immutable(PyObject* value) {
    const PyTypeObject* type = Py_TYPE(value);
    return type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type ||
           type == &PyBytes_Type || type == &PyBool_Type || value == Py_None ||
           (type != &PyDict_Type && type != &PyTuple_Type && type != &PyArray_Type &&
            PyArray_IsScalar(value, Generic) && !PyArray_IsScalar(value, Void));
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

// A C-contiguous array with memory of its own, or over `data`.
inline nb::object new_array(PyArray_Descr* dtype, int axes, const npy_intp* shape, void* data = nullptr) {
    Py_INCREF(dtype);
    const int flags = data ? NPY_ARRAY_WRITEABLE : 0;
    return checked(PyArray_NewFromDescr(&PyArray_Type, dtype, axes, shape, nullptr, data, flags, nullptr));
}

// The array that holds the memory of `array`, if `array` has one reference, covers all that memory,
// and is the only way to reach it.
PyArrayObject* sole_owner(PyArrayObject* array);

inline bool is_private(PyArrayObject* array) {
    PyArrayObject* owner = sole_owner(array);
    return owner && PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA);
}

// Whether NumPy has allocated `data` in shared memory.
bool is_placed(const void* data);
void copy_bytes_of(PyArrayObject* source, char* to, bool for_another_process);
nb::object copy_of(PyArrayObject* source);

// A list with a copy of each row, or None unless they are large and NumPy places them in shared memory.
nb::object placed_copies_of_rows(PyArrayObject* column);
void set_copying_threads(int count);

size_t size_of(PyObject* value);
nb::object snapshot(nb::object value, nb::handle copy_other);

void bind_alarm(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_columns(nb::module_& module);
void bind_digests(nb::module_& module);
void bind_keys(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_meter(nb::module_& module);
void bind_pages(nb::module_& module);
void bind_values(nb::module_& module);

}  // namespace headrace
