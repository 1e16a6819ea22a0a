// Makes one row at a time from columns.
//
// A structure is None for a leaf, or (kind, children). The kind is None for a tuple, the keys for a
// dict, and otherwise a callable that builds the container from a tuple of its children.
#pragma once

#include <cstring>

#include "python.h"

namespace headrace {

constexpr npy_intp kWorthReleasingTheGil = 1 << 16;

inline PyObject* kind_of(PyObject* structure) { return PyTuple_GET_ITEM(structure, 0); }
inline PyObject* children_of(PyObject* structure) { return PyTuple_GET_ITEM(structure, 1); }

class Assembler {
public:
    Assembler(nb::list columns, bool copy) : columns_(columns), copy_(copy) {}

    nb::object row(PyObject* structure, Py_ssize_t index) {
        next_column_ = 0;
        return build(structure, index);
    }

private:
    nb::list columns_;
    bool copy_;
    Py_ssize_t next_column_ = 0;

    nb::object build(PyObject* structure, Py_ssize_t index) {
        if (structure == Py_None) return leaf(index);
        PyObject *kind = kind_of(structure), *children = children_of(structure);
        const Py_ssize_t count = PyTuple_GET_SIZE(children);
        if (PyTuple_CheckExact(kind)) {
            nb::object dict = checked(PyDict_New());
            for (Py_ssize_t i = 0; i < count; ++i) {
                const nb::object child = build(PyTuple_GET_ITEM(children, i), index);
                if (PyDict_SetItem(dict.ptr(), PyTuple_GET_ITEM(kind, i), child.ptr()) < 0) {
                    throw nb::python_error();
                }
            }
            return dict;
        }
        nb::object tuple = checked(PyTuple_New(count));
        for (Py_ssize_t i = 0; i < count; ++i) {
            PyTuple_SET_ITEM(tuple.ptr(), i, build(PyTuple_GET_ITEM(children, i), index).release().ptr());
        }
        return kind == Py_None ? tuple : nb::handle(kind)(tuple);
    }

    static PyObject* checked_item(PyObject* list, Py_ssize_t index) {
        PyObject* item = PyList_GetItem(list, index);
        if (!item) throw nb::python_error();
        return item;
    }

    nb::object leaf(Py_ssize_t index) {
        if (next_column_ >= PyList_GET_SIZE(columns_.ptr())) throw nb::value_error("too few columns");
        PyObject* column = PyList_GET_ITEM(columns_.ptr(), next_column_++);
        if (PyList_CheckExact(column)) return nb::borrow(checked_item(column, index));
        if (is_plain_array(column) && PyArray_NDIM(as_array(column)) > 1 &&
            index < PyArray_DIM(as_array(column), 0)) {
            return array_row(as_array(column), index);
        }
        nb::object item = checked(PySequence_GetItem(column, index));
        const bool is_view = PyArray_Check(column) && (PyArray_NDIM(as_array(column)) > 1 ||
                                                       PyArray_TYPE(as_array(column)) == NPY_VOID);
        return copy_ && is_view ? item.attr("copy")() : item;
    }

    nb::object array_row(PyArrayObject* column, Py_ssize_t index) const {
        char* data = PyArray_BYTES(column) + index * PyArray_STRIDE(column, 0);
        // A column of one row that nothing else can reach is as good as a copy.
        const bool hand_over = copy_ && PyArray_DIM(column, 0) == 1 && is_private(column);
        if (copy_ && !hand_over && PyArray_IS_C_CONTIGUOUS(column) && PyArray_STRIDE(column, 0) < kWorthReleasingTheGil) {
            nb::object row = new_array(PyArray_DESCR(column), PyArray_NDIM(column) - 1, PyArray_DIMS(column) + 1);
            std::memcpy(PyArray_DATA(as_array(row)), data, byte_count(as_array(row)));
            return row;
        }
        Py_INCREF(PyArray_DESCR(column));
        nb::object row = checked(PyArray_NewFromDescr(
            &PyArray_Type, PyArray_DESCR(column), PyArray_NDIM(column) - 1, PyArray_DIMS(column) + 1,
            PyArray_STRIDES(column) + 1, data, hand_over || PyArray_ISWRITEABLE(column) ? NPY_ARRAY_WRITEABLE : 0,
            nullptr));
        if (PyArray_SetBaseObject(as_array(row), Py_NewRef(column)) < 0) throw nb::python_error();
        return copy_ && !hand_over ? copy_of(as_array(row)) : row;
    }
};

}  // namespace headrace
