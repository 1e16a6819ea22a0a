// Takes what a user's function has returned as it is now.
//
// A function may return a buffer that it will fill again, or a row of a table that the next function
// will edit. So whatever something else can still change is copied. Most results are fresh, or views
// of the function's input, and cost only this look.
#pragma once

#include <algorithm>
#include <vector>

#include "python.h"

namespace headrace {

class Detacher {
public:
    // `other(value, alone)` deals with all but the built-in kinds. Views of `inputs` are the
    // pipeline's own already.
    Detacher(nb::handle other, nb::handle inputs) : other_(other) {
        for (nb::handle input : inputs) {
            if (PyArray_Check(input.ptr())) inputs_.push_back(memory_of(input.ptr()));
        }
        std::sort(inputs_.begin(), inputs_.end());
    }

    nb::object operator()(nb::object value) const {
        try {
            const nb::object copy = of(value.ptr(), true, 0);
            return copy.is_valid() ? copy : std::move(value);
        } catch (const TooDeep&) {
            return value;  // It contains itself, and the stage that takes it apart will say so.
        }
    }

private:
    struct TooDeep {};

    nb::handle other_;
    std::vector<PyObject*> inputs_;

    static PyObject* memory_of(PyObject* array) {
        while (PyArray_BASE(as_array(array)) && PyArray_Check(PyArray_BASE(as_array(array)))) {
            array = PyArray_BASE(as_array(array));
        }
        return array;
    }

    // What is to stand in the place of `value`, or nothing if that may stay. `alone` means that the
    // path from the result to it is the only way to reach it.
    nb::object of(PyObject* value, bool alone, int depth) const {
        if (PyArray_CheckExact(value)) return of_array(value, alone && Py_REFCNT(value) == 1, depth);
        if (is_immutable(value)) return {};
        if (depth > kMaxNesting) throw TooDeep{};
        alone = alone && Py_REFCNT(value) == 1;
        if (PyDict_CheckExact(value)) return of_dict(value, alone, depth);
        if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) return of_items(value, alone, depth);
        const nb::object copy = other_(nb::handle(value), alone);
        return copy.ptr() == value ? nb::object() : copy;
    }

    nb::object of_array(PyObject* array, bool alone, int depth) const {
        if (!PyArray_ISWRITEABLE(as_array(array))) return {};
        PyObject* memory = array;
        for (PyObject* base; (base = PyArray_BASE(as_array(memory))); memory = base) {
            alone = alone && Py_REFCNT(base) == 1;
            if (PyArray_Check(base)) continue;
            alone = alone && PyCapsule_IsValid(base, kLeaseName);  // Any other may lend its memory again.
            break;
        }
        alone = alone && (PyArray_BASE(as_array(memory)) || PyArray_CHKFLAGS(as_array(memory), NPY_ARRAY_OWNDATA));
        if (alone || std::binary_search(inputs_.begin(), inputs_.end(), memory)) return {};
        if (is_plain_array(array)) return copy_of(as_array(array));
        const nb::object copy = checked(PyArray_NewCopy(as_array(array), NPY_CORDER));
        if (PyArray_TYPE(as_array(copy)) == NPY_OBJECT) {
            auto** items = static_cast<PyObject**>(PyArray_DATA(as_array(copy)));
            for (npy_intp i = 0, count = PyArray_SIZE(as_array(copy)); i < count; ++i) {
                if (nb::object item = of(items[i], false, depth + 1)) Py_SETREF(items[i], item.release().ptr());
            }
        }
        return copy;
    }

    nb::object of_dict(PyObject* dict, bool alone, int depth) const {
        const nb::object copy = alone ? nb::object() : checked(PyDict_Copy(dict));
        PyObject *target = alone ? dict : copy.ptr(), *key, *item;
        for (Py_ssize_t at = 0; PyDict_Next(target, &at, &key, &item);) {
            const nb::object changed = of(item, alone, depth + 1);
            if (changed.is_valid() && PyDict_SetItem(target, key, changed.ptr()) < 0) throw nb::python_error();
        }
        return copy;
    }

    nb::object of_items(PyObject* items, bool alone, int depth) const {
        const bool is_list = PyList_CheckExact(items);
        nb::object copy = is_list && !alone ? checked(PySequence_List(items)) : nb::object();
        for (Py_ssize_t i = 0; i < Py_SIZE(items); ++i) {
            nb::object changed = of(PySequence_Fast_GET_ITEM(items, i), alone, depth + 1);
            if (!changed.is_valid()) continue;
            if (!is_list && !copy.is_valid()) copy = checked(PySequence_List(items));
            if (PyList_SetItem(copy.is_valid() ? copy.ptr() : items, i, changed.release().ptr()) < 0) {
                throw nb::python_error();
            }
        }
        return is_list || !copy.is_valid() ? copy : checked(PyList_AsTuple(copy.ptr()));
    }
};

}  // namespace headrace
