// The loops that call user code once an element. Each stops at a limit of time or bytes, so that a
// block stays small when elements suddenly turn slow or large, and hands back an exception along
// with the results that came before it.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <time.h>

#include <cstring>
#include <utility>
#include <vector>

#include "assembler.h"
#include "meter.h"
#include "results.h"

namespace headrace {
namespace {

double now() {
#ifdef CLOCK_MONOTONIC_COARSE
    constexpr clockid_t kClock = CLOCK_MONOTONIC_COARSE;
#else
    constexpr clockid_t kClock = CLOCK_MONOTONIC;
#endif
    return seconds_on(kClock);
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

nb::object positions_array(const std::vector<int64_t>& positions) {
    npy_intp count = positions.size();
    nb::object array = checked(PyArray_SimpleNew(1, &count, NPY_INT64));
    if (count) std::memcpy(PyArray_DATA(as_array(array)), positions.data(), count * sizeof(int64_t));
    return array;
}

// A function, whether it is a filter's, and its stage's number.
using Step = std::tuple<nb::object, bool, int>;

// The elements and ticks of each step. The last step's elements are counted with its blocks.
class Tally {
public:
    Tally(const std::vector<Step>& steps, Meter* meter) : steps_(steps), meter_(meter), sums_(steps.size()) {}

    void after(size_t step, bool passed) {
        const double before = std::exchange(time, now());
        sums_[step].ticks += time - before;
        sums_[step].elements += passed;
    }

    ~Tally() {
        for (size_t step = 0; meter_ && step < steps_.size(); ++step) {
            const int stage = std::get<2>(steps_[step]);
            meter_->add(stage, Meter::kTicks, sums_[step].ticks);
            if (step + 1 == steps_.size()) break;
            meter_->add(stage, Meter::kElements, sums_[step].elements);
            meter_->add(stage, Meter::kFused, 1);
        }
    }

    double time = now();

private:
    struct Sums {
        double ticks = 0;
        size_t elements = 0;
    };
    const std::vector<Step>& steps_;
    Meter* meter_;
    std::vector<Sums> sums_;
};

// Each row goes through all steps before the next is made, so that what they drop can serve the next.
nb::tuple call_each(const std::vector<Step>& steps, nb::handle structure, nb::list columns, bool copy,
                    Py_ssize_t start, Py_ssize_t stop, size_t most_bytes, double seconds, Py_ssize_t due, Py_ssize_t group,
                    Meter* meter, nb::handle detach_other, bool uses_up) {
    if (group < 1) throw nb::value_error("a group has at least one row");
    Assembler assembler(columns, copy);
    const Detacher detached(detach_other, columns);
    std::vector<PyObject*> lists;
    for (nb::handle column : columns) {
        if (uses_up && PyList_CheckExact(column.ptr())) lists.push_back(column.ptr());
    }
    nb::list results;
    std::vector<int64_t> kept;
    Tally tally(steps, meter);
    const double deadline = tally.time + seconds;
    size_t bytes = 0;
    Py_ssize_t i = start;
    while (i < stop) {
        nb::object value = assembler.recycled_row(structure.ptr(), i);
        // The block lets go of the row, so that a function which returns it is seen to be its only owner.
        for (PyObject* list : lists) PyList_SetItem(list, i, Py_NewRef(Py_None));
        int passes = 1;
        for (size_t step = 0; step < steps.size() && passes; ++step) {
            const auto& [function, is_filter, stage] = steps[step];
            nb::object result = nb::steal(PyObject_CallOneArg(function.ptr(), value.ptr()));
            if (result.is_valid() && PyCoro_CheckExact(result.ptr())) {
                return nb::make_tuple(results, positions_array(kept), i, nb::make_tuple(step, result));
            }
            passes = !result.is_valid() ? -1 : is_filter ? PyObject_IsTrue(result.ptr()) : 1;
            tally.after(step, passes);
            if (passes < 0) {
                const nb::object error = caught();
                return nb::make_tuple(results, positions_array(kept), i, nb::make_tuple(step, error));
            }
            if (is_filter) continue;
            value.reset();
            assembler.let_go_of(result);
            value = detached(std::move(result));
        }
        if (passes) {
            append(results, value);
            kept.push_back(i);
            bytes += size_of(value.ptr());
        }
        ++i;
        if (bytes >= most_bytes || (tally.time > deadline && i >= due && (i - due) % group == 0)) break;
    }
    return nb::make_tuple(results, positions_array(kept), i, nb::none());
}

void detach(nb::list values, nb::handle inputs, nb::handle other) {
    const Detacher detached(other, inputs);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(values.ptr()); ++i) {
        if (is_immutable(PyList_GET_ITEM(values.ptr(), i))) continue;
        nb::object value = nb::borrow(PyList_GET_ITEM(values.ptr(), i));
        PyList_SetItem(values.ptr(), i, Py_NewRef(Py_None));
        PyList_SetItem(values.ptr(), i, detached(std::move(value)).release().ptr());
    }
}

nb::list take_detached(nb::list values, size_t most_bytes, nb::handle other) {
    const Detacher detached(other, nb::tuple());
    nb::list taken;
    size_t bytes = 0;
    Py_ssize_t count = 0;
    while (count < PyList_GET_SIZE(values.ptr()) && (!count || bytes < most_bytes)) {
        const nb::object value = detached(nb::borrow(PyList_GET_ITEM(values.ptr(), count++)));
        bytes += size_of(value.ptr());
        append(taken, value);
    }
    if (PyList_SetSlice(values.ptr(), 0, count, nullptr) < 0) throw nb::python_error();
    return taken;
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
    using nb::literals::operator""_a;
    module.def("call_each", &call_each, "steps"_a, "structure"_a.none(), "columns"_a, "copy"_a, "start"_a,
               "stop"_a, "most_bytes"_a, "seconds"_a, "due"_a, "group"_a, "meter"_a.none(),
               "detach_other"_a, "uses_up"_a);
    module.def("detach", &detach);
    module.def("take_detached", &take_detached);
    module.def("pull", &pull);
}

}  // namespace headrace
