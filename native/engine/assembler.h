// Makes one row at a time from columns.
//
// A structure is None for a leaf, or (kind, children). The kind is None for a tuple, the keys for a
// dict, and otherwise a callable that builds the container from a tuple of its children.
#pragma once

#include <cstring>
#include <vector>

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

    // As `row`, but from the dict and the views of the last one, where nobody has kept or changed
    // them. Making and freeing those costs as much as a small function of the user's: without this,
    // the `series` benchmark takes a seventh longer by row. The price is that what a function
    // stores in its row lives until the next row is made.
    nb::object recycled_row(PyObject* structure, Py_ssize_t index) {
        if (copy_) return row(structure, index);
        views_.resize(columns_.size());
        if (dict_.is_valid() && Py_REFCNT(dict_.ptr()) == 1 && refill_dict(structure, index)) return dict_;
        dict_.reset();
        nb::object made = row(structure, index);
        if (structure != Py_None && PyTuple_CheckExact(kind_of(structure))) dict_ = made;
        return made;
    }

    // A row that a function has returned cannot be recycled.
    void let_go_of(nb::handle result) {
        if (dict_.ptr() == result.ptr()) dict_.reset();
    }

private:
    struct View {
        nb::object array;
        int flags;
    };

    nb::list columns_;
    bool copy_;
    Py_ssize_t next_column_ = 0;
    nb::object dict_;
    std::vector<View> views_;  // by column; empty unless rows are recycled

    bool refill_dict(PyObject* structure, Py_ssize_t index) {
        PyObject *keys = kind_of(structure), *key, *item;
        if (PyDict_GET_SIZE(dict_.ptr()) != PyTuple_GET_SIZE(keys)) return false;
        next_column_ = 0;
        for (Py_ssize_t at = 0, i = 0; PyDict_Next(dict_.ptr(), &at, &key, &item); ++i) {
            if (key != PyTuple_GET_ITEM(keys, i)) return false;
            PyObject* child = PyTuple_GET_ITEM(children_of(structure), i);
            if (child == Py_None && item == last_view() && Py_REFCNT(item) == 2 && move_view(index)) {
                ++next_column_;
            } else if (PyDict_SetItem(dict_.ptr(), key, build(child, index).ptr()) < 0) {
                throw nb::python_error();
            }
        }
        return true;
    }

    PyObject* last_view() const { return size_t(next_column_) < views_.size() ? views_[next_column_].array.ptr() : nullptr; }

    // Points the last view of the next column at another row, if it is still as it was made.
    bool move_view(Py_ssize_t index) const {
        PyArrayObject* column = as_array(PyList_GET_ITEM(columns_.ptr(), next_column_));
        auto* view = reinterpret_cast<PyArrayObject_fields*>(last_view());
        bool intact = view->flags == views_[next_column_].flags && view->descr == PyArray_DESCR(column) &&
                      view->nd == PyArray_NDIM(column) - 1 && !view->weakreflist &&
                      index < PyArray_DIM(column, 0) && PyArray_ISALIGNED(column);
        for (int axis = 0; intact && axis < view->nd; ++axis) {
            intact = view->dimensions[axis] == PyArray_DIM(column, axis + 1) && view->strides[axis] == PyArray_STRIDE(column, axis + 1);
        }
        if (intact) view->data = PyArray_BYTES(column) + index * PyArray_STRIDE(column, 0);
        return intact;
    }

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
        PyObject* view = last_view();
        const bool moved = view && Py_REFCNT(view) == 1 && move_view(index);
        const size_t number = next_column_++;
        if (moved) return nb::borrow(view);
        PyObject* column = PyList_GET_ITEM(columns_.ptr(), number);
        if (PyList_CheckExact(column)) return nb::borrow(checked_item(column, index));
        if (is_plain_array(column) && PyArray_NDIM(as_array(column)) > 1 &&
            index < PyArray_DIM(as_array(column), 0)) {
            nb::object row = array_row(as_array(column), index);
            if (number < views_.size()) views_[number] = {row, PyArray_FLAGS(as_array(row))};
            return row;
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
