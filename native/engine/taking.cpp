// The consumer's `next` for an element that is ready. A trainer calls it with cold caches, where a
// method in Python takes microseconds.
#include "python.h"

#include <structmember.h>

namespace headrace {
namespace {

struct Taker {
    PyObject_HEAD
    PyObject* rows;
};

Taker* as_taker(PyObject* object) { return reinterpret_cast<Taker*>(object); }

PyObject* take(PyObject* self) {
    PyObject* rows = as_taker(self)->rows;
    if (!rows || !PyList_CheckExact(rows) || PyList_GET_SIZE(rows) < 2) {
        return PyObject_CallMethod(self, "_next_at_an_edge", nullptr);
    }
    const Py_ssize_t last = PyList_GET_SIZE(rows) - 1;
    PyObject* row = PyList_GET_ITEM(rows, last);
    Py_SET_SIZE(rows, last);  // the list's reference becomes the caller's
    return row;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(as_taker(self)->rows);
    return 0;
}

int clear(PyObject* self) {
    Py_CLEAR(as_taker(self)->rows);
    return 0;
}

void deallocate(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

PyMemberDef members[] = {{"_rows", T_OBJECT_EX, offsetof(Taker, rows), 0, nullptr}, {}};

PyType_Slot slots[] = {
    {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
    {Py_tp_iternext, reinterpret_cast<void*>(take)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_clear, reinterpret_cast<void*>(clear)},
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_members, members},
    {0, nullptr},
};

PyType_Spec spec = {"headrace.core._native.Taker", sizeof(Taker), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace

void bind_taking(nb::module_& module) { module.attr("Taker") = checked(PyType_FromSpec(&spec)); }

}  // namespace headrace
