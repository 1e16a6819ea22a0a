// Walks over one Python value: how large it is, and a copy that nobody else can change.
#include <algorithm>
#include <utility>
#include <vector>

#include "python.h"

namespace headrace {
namespace {

// What `measure_for` in data/sizes.py says of a class: a function or None, and whether to look inside.
nb::object measure_for(PyTypeObject* type) {
    constexpr Py_ssize_t kMostClasses = 1024;  // a program may make classes without end
    static PyObject* const known = PyDict_New();
    const nb::handle key(reinterpret_cast<PyObject*>(type));
    if (PyObject* found = PyDict_GetItem(known, key.ptr())) return nb::borrow(found);
    nb::object answer = nb::module_::import_("headrace.data.sizes").attr("measure_for")(key);
    if (PyDict_GET_SIZE(known) >= kMostClasses) PyDict_Clear(known);
    if (PyDict_SetItem(known, key.ptr(), answer.ptr()) < 0) PyErr_Clear();
    return answer;
}

// An estimate of the memory that a value keeps alive. It goes through all that the value alone refers
// to. What an object shares with others may be a whole dataset, so only a little of that is looked at.
class Sizer {
public:
    size_t total = 0;

    void add(PyObject* value, int depth) {
        total += kObjectBytes;
        if (PyArray_CheckExact(value)) {
            add_array(as_array(value), depth);
        } else if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) {
        } else if (PyBytes_Check(value) || PyByteArray_Check(value)) {
            total += Py_SIZE(value);
        } else if (PyUnicode_Check(value)) {
            total += PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value);
        } else if (depth > kMaxNesting || stopped_) {
            stopped_ = true;
        } else if (!is_immutable(value)) {
            const bool outer = shared_;
            shared_ |= outermost_ && Py_REFCNT(value) > 1;
            add_container(nb::borrow(value).ptr(), depth);  // a measure lets other threads run
            shared_ = outer;
        }
    }

    void add_element(PyObject* value) {
        shared_count_ = 0;
        stopped_ = false;
        add(value, 0);
    }

private:
    static constexpr size_t kObjectBytes = 40, kArrayBytes = 80, kDictBytes = 144;
    static constexpr size_t kMostShared = 64, kMostBases = 8, kSmallestBase = 1 << 15;

    struct Base {
        PyObject* object;
        Py_ssize_t views;
        size_t viewed_bytes;
    };

    PyObject* outermost_ = nullptr;  // the object that the walk is within
    PyObject* shared_objects_[kMostShared];
    Base bases_[kMostBases];
    size_t shared_count_ = 0, base_count_ = 0;
    bool stopped_ = false, shared_ = false;

    void add_container(PyObject* value, int depth) {
        if (PyTuple_Check(value) || PyList_Check(value)) {
            for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
                add(PySequence_Fast_GET_ITEM(value, i), depth + 1);
            }
        } else if (PyDict_Check(value)) {
            total += kDictBytes;
            PyObject *key, *item;
            for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) add(item, depth + 1);
        } else if (!(PyType_Check(value) || PyModule_Check(value) || PyFunction_Check(value)) && is_new(value)) {
            add_object(value, depth);
        }
    }

    void add_array(PyArrayObject* array, int depth) {
        const size_t bytes = byte_count(array);
        total += kArrayBytes + bytes;
        if (PyObject* base = PyArray_BASE(array)) add_base(base, bytes);
        if (PyArray_TYPE(array) == NPY_VSTRING) add_object(reinterpret_cast<PyObject*>(array), depth);
        if (PyArray_TYPE(array) != NPY_OBJECT || !PyArray_ISONESEGMENT(array)) return;
        stopped_ |= depth > kMaxNesting;
        const nb::object held = nb::borrow(reinterpret_cast<PyObject*>(array));
        PyObject** items = static_cast<PyObject**>(PyArray_DATA(array));
        for (npy_intp i = 0, count = PyArray_SIZE(array); i < count && !stopped_; ++i) {
            if (items[i]) add(items[i], depth + 1);
        }
    }

    // All of a base counts once the views that were met are all that keeps it alive.
    void add_base(PyObject* object, size_t viewed_bytes) {
        if (Py_REFCNT(object) > static_cast<Py_ssize_t>(kMostBases)) return;
        const size_t bytes = PyArray_CheckExact(object) ? byte_count(as_array(object))
                             : PyBytes_Check(object)    ? Py_SIZE(object)
                                                        : 0;
        if (bytes < kSmallestBase) return;
        Base* const end = bases_ + std::min(base_count_, kMostBases);
        Base* base = std::find_if(bases_, end, [&](const Base& each) { return each.object == object; });
        if (base == end) *(base = &bases_[base_count_++ % kMostBases]) = {object, 0, 0};
        base->viewed_bytes += viewed_bytes;
        if (++base->views == Py_REFCNT(object)) total += bytes - std::min(bytes, base->viewed_bytes);
    }

    bool is_new(PyObject* value) {
        if (!shared_) return true;
        PyObject** const end = shared_objects_ + shared_count_;
        if (value == outermost_ || shared_count_ == kMostShared || std::find(shared_objects_, end, value) != end) {
            return false;
        }
        shared_objects_[shared_count_++] = value;
        return true;
    }

    void add_object(PyObject* value, int depth) {
        const nb::object answer = measure_for(Py_TYPE(value));
        bool looks_inside = PyTuple_GET_ITEM(answer.ptr(), 1) == Py_True;
        if (PyObject* measure = PyTuple_GET_ITEM(answer.ptr(), 0); measure != Py_None) {
            const nb::object stated = nb::steal(PyObject_CallOneArg(measure, value));
            if (!stated.is_valid() && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
            const Py_ssize_t bytes = stated.is_valid() ? PyNumber_AsSsize_t(stated.ptr(), nullptr) : -1;
            PyErr_Clear();
            total += std::max<Py_ssize_t>(bytes, 0);
            looks_inside |= bytes < 0;
        }
        if (!looks_inside || !PyObject_IS_GC(value) || !Py_TYPE(value)->tp_traverse) return;
        // The parts are gathered first, because no Python code may run within a traversal.
        std::vector<nb::object> parts;
        Py_TYPE(value)->tp_traverse(value, gather, &parts);
        PyObject* const outer = std::exchange(outermost_, outermost_ ? outermost_ : value);
        for (nb::object& part : parts) {
            PyObject* const borrowed = part.ptr();
            if (Py_REFCNT(borrowed) > 1) part.reset();  // ours would make it look shared
            add(borrowed, depth + 1);
        }
        outermost_ = outer;
    }

    static int gather(PyObject* value, void* parts) {
        static_cast<std::vector<nb::object>*>(parts)->push_back(nb::borrow(value));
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
