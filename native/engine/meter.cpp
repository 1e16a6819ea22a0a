// The meter for Python, and the iterator that charges a stage for its blocks.
#include "python.h"

#include "meter.h"

namespace headrace {
namespace {

// An iterator whose time and elements count for a stage. What has no length counts as nothing.
struct Counted {
    nb::object blocks, owner;
    Meter* meter;
    int stage;
};

PyObject* next_counted(PyObject* object) {
    Counted* self = nb::inst_ptr<Counted>(object);
    if (!self->blocks.is_valid()) return nullptr;
    const int outer = self->meter->enter(self->stage);
    PyObject* block = PyIter_Next(self->blocks.ptr());
    const PySequenceMethods* methods = block ? Py_TYPE(block)->tp_as_sequence : nullptr;
    const Py_ssize_t length = methods && methods->sq_length ? methods->sq_length(block) : 0;
    self->meter->enter(outer);
    if (length < 0) Py_CLEAR(block);
    if (length > 0) self->meter->add(self->stage, Meter::kElements, length);
    return block;
}

int traverse_counted(PyObject* object, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(object));
    if (nb::inst_ready(object)) Py_VISIT(nb::inst_ptr<Counted>(object)->blocks.ptr());
    return 0;
}

int clear_counted(PyObject* object) {
    nb::inst_ptr<Counted>(object)->blocks.reset();
    return 0;
}

PyType_Slot counted_slots[] = {
    {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
    {Py_tp_iternext, reinterpret_cast<void*>(next_counted)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse_counted)},
    {Py_tp_clear, reinterpret_cast<void*>(clear_counted)},
    {0, nullptr},
};

Counted count(nb::handle owner, int stage, nb::handle start, nb::handle arguments) {
    Meter* meter = nb::cast<Meter*>(owner);
    const int outer = meter->enter(stage);
    PyObject* blocks = PyObject_CallObject(start.ptr(), arguments.ptr());
    meter->enter(outer);
    return {nb::iter(checked(blocks)), nb::borrow(owner), meter, stage};
}

struct PixelWork {
    Meter::Column kind;
};

}  // namespace

void bind_meter(nb::module_& module) {
    nb::class_<Counted>(module, "Counted", nb::type_slots(counted_slots)).def("close", [](Counted& self) {
        if (self.blocks.is_valid() && nb::hasattr(self.blocks, "close")) self.blocks.attr("close")();
    });
    nb::class_<PixelWork>(module, "PixelWork")
        .def("__enter__", [](PixelWork&) { Meter::begin_pixel_work(); })
        .def("__exit__", [](PixelWork& self, nb::args) { Meter::end_pixel_work(self.kind); });
    module.attr("DECODING_IMAGES") = PixelWork{Meter::kImages};
    module.attr("DECODING_VIDEO") = PixelWork{Meter::kVideo};
    module.attr("SCALING") = PixelWork{Meter::kScaling};
    nb::class_<Meter>(module, "Meter")
        .def(nb::init<>())
        .def("count", &count)
        .def("enter", &Meter::enter)
        .def("leave", [](Meter& meter, int outer, double elements) {
            meter.add(meter.enter(outer), Meter::kElements, elements);
        })
        .def("add_call", [](Meter& meter, int stage, double seconds, double blocked) {
            meter.add(stage, Meter::kSeconds, seconds);
            meter.add(stage, Meter::kBlocked, blocked);
            meter.collect_pixel_work(stage);
        })
        .def("table", [](const Meter& meter) {
            return nb::bytes(meter.rows.data(), meter.rows.size() * sizeof meter.rows[0]);
        });
}

}  // namespace headrace
