// The loops that call user code once an element. Each stops at a limit of time or bytes, so that a
// block stays small when elements suddenly turn slow or large, and hands back an exception along
// with the results that came before it.
#include <time.h>

#include <cstring>
#include <vector>

#include "python.h"

namespace headrace {
namespace {

double now() {
#ifdef CLOCK_MONOTONIC_COARSE
    constexpr clockid_t kClock = CLOCK_MONOTONIC_COARSE;
#else
    constexpr clockid_t kClock = CLOCK_MONOTONIC;
#endif
    timespec time;
    clock_gettime(kClock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// The exception being raised. KeyboardInterrupt and its kind are no element's fault and go on up.
nb::object caught() {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return nb::steal(value);
}

nb::object call_on(nb::handle function, nb::handle items, Py_ssize_t i) {
    const nb::object item = nb::borrow(PyList_GET_ITEM(items.ptr(), i));
    return nb::steal(PyObject_CallOneArg(function.ptr(), item.ptr()));
}

nb::tuple call_each(nb::handle function, nb::list items, Py_ssize_t start, size_t most_bytes, double seconds) {
    nb::list results;
    const double deadline = now() + seconds;
    size_t bytes = 0;
    for (Py_ssize_t i = start; i < PyList_GET_SIZE(items.ptr()); ++i) {
        const nb::object result = call_on(function, items, i);
        if (!result.is_valid()) return nb::make_tuple(results, caught());
        append(results, result);
        bytes += size_of(result.ptr());
        if (bytes >= most_bytes || now() > deadline) break;
    }
    return nb::make_tuple(results, nb::none());
}

nb::tuple test_each(nb::handle function, nb::list items, Py_ssize_t start, double seconds) {
    std::vector<int64_t> kept;
    nb::object error = nb::none();
    const double deadline = now() + seconds;
    Py_ssize_t i = start;
    while (i < PyList_GET_SIZE(items.ptr())) {
        const nb::object verdict = call_on(function, items, i);
        const int truth = verdict.is_valid() ? PyObject_IsTrue(verdict.ptr()) : -1;
        if (truth < 0) {
            error = caught();
            break;
        }
        if (truth) kept.push_back(i);
        ++i;
        if (now() > deadline) break;
    }
    npy_intp count = kept.size();
    nb::object positions = checked(PyArray_SimpleNew(1, &count, NPY_INT64));
    if (count) std::memcpy(PyArray_DATA(as_array(positions)), kept.data(), count * sizeof(int64_t));
    return nb::make_tuple(positions, i, error);
}

// Appends to `items`, where another thread can take them while the iterator blocks.
nb::tuple pull(nb::handle iterator, nb::list items, Py_ssize_t most, size_t most_bytes, double seconds,
               nb::handle copy_other) {
    if (!PyIter_Check(iterator.ptr())) throw nb::type_error("expected an iterator");
    const double deadline = now() + seconds;
    Py_ssize_t count = 0;
    size_t bytes = 0;
    do {
        nb::object item = nb::steal(PyIter_Next(iterator.ptr()));
        if (!item.is_valid()) return nb::make_tuple(count, bytes, true, PyErr_Occurred() ? caught() : nb::none());
        item = snapshot(std::move(item), copy_other);
        bytes += size_of(item.ptr());
        append(items, item);
    } while (++count < most && bytes < most_bytes && now() < deadline);
    return nb::make_tuple(count, bytes, false, nb::none());
}

}  // namespace

void bind_calls(nb::module_& module) {
    module.def("call_each", &call_each);
    module.def("test_each", &test_each);
    module.def("pull", &pull);
}

}  // namespace headrace
