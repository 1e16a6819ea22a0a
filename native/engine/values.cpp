// Walks over one Python value: how large it is, and a copy that nobody else can change.
#include <algorithm>

#include "python.h"

namespace headrace {
namespace {

// An estimate of the memory that a value keeps alive. It stops early on cycles and large graphs.
class Sizer {
public:
    size_t total = 0;

    void add(PyObject* value, int depth) {
        total += kObjectBytes;
        if (PyArray_CheckExact(value)) {
            add_array(as_array(value), depth);
        } else if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) {
        } else if (depth > kMaxNesting || stopped_) {
            stopped_ = true;
        } else if (PyTuple_Check(value) || PyList_Check(value)) {
            add_items(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value), depth);
        } else if (PyDict_Check(value)) {
            total += kDictBytes;
            PyObject *key, *item;
            for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) add(item, depth + 1);
        } else if (PyBytes_Check(value) || PyByteArray_Check(value)) {
            total += Py_SIZE(value);
        } else if (PyUnicode_Check(value)) {
            total += PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value);
        } else if (!is_immutable(value)) {
            add_object(value, depth);
        }
    }

    void add_element(PyObject* value) {
        objects_left_ = kMostObjects;
        stopped_ = false;
        add(value, 0);
    }

private:
    static constexpr size_t kObjectBytes = 40, kArrayBytes = 80, kDictBytes = 144;
    static constexpr int kMostObjects = 64;
    int objects_left_ = kMostObjects;
    int depth_ = 0;
    bool stopped_ = false;

    void add_items(PyObject** items, Py_ssize_t count, int depth) {
        for (Py_ssize_t i = 0; i < count; ++i) add(items[i], depth + 1);
    }

    void add_array(PyArrayObject* array, int depth) {
        total += kArrayBytes + byte_count(array);
        if (PyArray_TYPE(array) != NPY_OBJECT || !PyArray_IS_C_CONTIGUOUS(array)) return;
        if (depth > kMaxNesting || stopped_) {
            stopped_ = true;
            return;
        }
        add_items(static_cast<PyObject**>(PyArray_DATA(array)), PyArray_SIZE(array), depth);
    }

    // Tensors of other libraries state their size. Other objects are the sum of their attributes.
    void add_object(PyObject* value, int depth) {
        if (--objects_left_ < 0 || PyType_Check(value) || PyModule_Check(value) || PyFunction_Check(value)) {
            return;
        }
        static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
        const nb::object held = nb::borrow(value);
        if (PyObject_HasAttr(reinterpret_cast<PyObject*>(Py_TYPE(value)), nbytes)) {
            const nb::object stated = nb::steal(PyObject_GetAttr(value, nbytes));
            const Py_ssize_t bytes = stated.is_valid() ? PyNumber_AsSsize_t(stated.ptr(), nullptr) : -1;
            PyErr_Clear();
            if (bytes >= 0) {
                total += bytes;
                return;
            }
        }
        if (!PyObject_IS_GC(value) || !Py_TYPE(value)->tp_traverse) return;
        const int outer = depth_;
        depth_ = depth + 1;
        Py_TYPE(value)->tp_traverse(value, visit, this);
        depth_ = outer;
    }

    static int visit(PyObject* value, void* context) {
        auto* self = static_cast<Sizer*>(context);
        self->add(value, self->depth_);
        return 0;
    }
};

struct TooDeep {};

// `alone` means that the path from the element to this value is the only way to reach it. Such a
// value is already private, so a freshly made element is never copied.
class Snapshot {
public:
    explicit Snapshot(nb::handle copy_other) : copy_other_(copy_other) {}

    nb::object of(PyObject* value, bool alone, int depth) const {
        if (is_immutable(value)) return nb::borrow(value);
        if (depth > kMaxNesting) throw TooDeep{};
        alone = alone && Py_REFCNT(value) == 1;
        if (is_plain_array(value)) return of_array(as_array(value), alone);
        if (PyDict_CheckExact(value)) return of_dict(value, alone, depth);
        if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) return of_items(value, alone, depth);
        return copy_other_(nb::handle(value));
    }

private:
    nb::handle copy_other_;

    static nb::object of_array(PyArrayObject* array, bool alone) {
        const bool keep = alone && PyArray_ISWRITEABLE(array) && is_private(array);
        return keep ? nb::borrow(reinterpret_cast<PyObject*>(array)) : copy_of(array);
    }

    nb::object of_dict(PyObject* dict, bool alone, int depth) const {
        nb::object result = alone ? nb::borrow(dict) : checked(PyDict_Copy(dict));
        PyObject *key, *item;
        for (Py_ssize_t at = 0; PyDict_Next(result.ptr(), &at, &key, &item);) {
            const nb::object copy = of(item, alone, depth + 1);
            if (copy.ptr() != item && PyDict_SetItem(result.ptr(), key, copy.ptr()) < 0) {
                throw nb::python_error();
            }
        }
        return result;
    }

    nb::object of_items(PyObject* items, bool alone, int depth) const {
        const nb::object result = checked(PyList_New(0));
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items); ++i) {
            append(result, of(PySequence_Fast_GET_ITEM(items, i), alone, depth + 1));
        }
        return PyList_CheckExact(items) ? result : checked(PyList_AsTuple(result.ptr()));
    }
};

void own(nb::list items, nb::handle copy_other) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items.ptr()); ++i) {
        nb::object item = nb::borrow(PyList_GET_ITEM(items.ptr(), i));
        PyList_SetItem(items.ptr(), i, Py_NewRef(Py_None));
        PyList_SetItem(items.ptr(), i, snapshot(std::move(item), copy_other).release().ptr());
    }
}

size_t size_of_all(nb::list values) {
    Sizer sizer;
    for (nb::handle value : values) sizer.add_element(value.ptr());
    return sizer.total;
}

}  // namespace

size_t size_of(PyObject* value) {
    Sizer sizer;
    sizer.add(value, 0);
    return sizer.total;
}

nb::object snapshot(nb::object value, nb::handle copy_other) {
    try {
        return Snapshot(copy_other).of(value.ptr(), true, 0);
    } catch (const TooDeep&) {
        return copy_other(value);
    }
}

void bind_values(nb::module_& module) {
    module.def("size_of", &size_of_all);
    module.def("own", &own);
}

}  // namespace headrace
