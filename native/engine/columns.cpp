// Rows into columns and back.
#include <algorithm>
#include <cstring>
#include <optional>

#include "assembler.h"

namespace headrace {
namespace {

nb::list with_large_rows_copied(nb::list columns) {
    nb::list result;
    for (nb::handle column : columns) {
        const nb::object copies = is_plain_array(column.ptr()) ? placed_copies_of_rows(as_array(column)) : nb::none();
        append(result, copies.is_none() ? column : nb::handle(copies));
    }
    return result;
}

nb::list assemble(nb::handle structure, nb::list columns, Py_ssize_t count, bool copy) {
    Assembler assembler(copy && count > 1 ? with_large_rows_copied(columns) : columns, copy);
    nb::list rows;
    for (Py_ssize_t i = 0; i < count; ++i) append(rows, assembler.row(structure.ptr(), i));
    return rows;
}

// In what follows, `open_other` gives (kind, children) for containers other than plain dicts and
// tuples, and None for leaves.
nb::object opened(PyObject* value, nb::handle open_other) {
    if (PyTuple_CheckExact(value)) return nb::make_tuple(nb::none(), nb::handle(value));
    if (PyArray_CheckExact(value) || PyList_CheckExact(value) || is_immutable(value)) return nb::none();
    if (!PyDict_CheckExact(value)) return open_other(nb::handle(value));
    return nb::make_tuple(checked(PySequence_Tuple(value)), checked(PyList_AsTuple(checked(PyDict_Values(value)).ptr())));
}

// The structure of `value`, or nothing if it is nested too deeply.
nb::object structure_of(PyObject* value, nb::handle open_other, nb::list& leaves, int depth) {
    const nb::object container = opened(value, open_other);
    if (container.is_none()) {
        append(leaves, value);
        return container;
    }
    if (depth == kMaxNesting) return {};
    nb::list children;
    for (nb::handle child : nb::handle(children_of(container.ptr()))) {
        const nb::object structure = structure_of(child.ptr(), open_other, leaves, depth + 1);
        if (!structure.is_valid()) return {};
        append(children, structure);
    }
    return nb::make_tuple(nb::handle(kind_of(container.ptr())), checked(PyList_AsTuple(children.ptr())));
}

nb::object flatten(nb::handle tree, nb::handle open_other) {
    nb::list leaves;
    const nb::object structure = structure_of(tree.ptr(), open_other, leaves, 0);
    return structure.is_valid() ? nb::object(nb::make_tuple(leaves, structure)) : nb::none();
}

class Splitter {
public:
    Splitter(nb::list columns, nb::handle open_other) : columns_(columns), open_other_(open_other) {}

    bool split(PyObject* structure, PyObject* row) {
        next_column_ = 0;
        return walk(structure, row);
    }

private:
    nb::list columns_;
    nb::handle open_other_;
    Py_ssize_t next_column_ = 0;

    static bool equal(PyObject* a, PyObject* b) {
        if (a == b) return true;
        const int same = Py_TYPE(a) == Py_TYPE(b) ? PyObject_RichCompareBool(a, b, Py_EQ) : 0;
        if (same < 0) throw nb::python_error();
        return same;
    }

    bool walk(PyObject* structure, PyObject* value) {
        if (structure == Py_None) {
            append(PyList_GET_ITEM(columns_.ptr(), next_column_++), value);
            return true;
        }
        PyObject *kind = kind_of(structure), *children = children_of(structure);
        if (kind == Py_None) return PyTuple_CheckExact(value) && walk_tuple(children, value);
        if (PyTuple_CheckExact(kind)) return PyDict_CheckExact(value) && walk_dict(kind, children, value);
        const nb::object opened = open_other_(nb::handle(value));
        return !opened.is_none() && equal(kind, kind_of(opened.ptr())) &&
               walk_tuple(children, children_of(opened.ptr()));
    }

    bool walk_tuple(PyObject* children, PyObject* tuple) {
        if (PyTuple_GET_SIZE(tuple) != PyTuple_GET_SIZE(children)) return false;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
            if (!walk(PyTuple_GET_ITEM(children, i), PyTuple_GET_ITEM(tuple, i))) return false;
        }
        return true;
    }

    bool walk_dict(PyObject* keys, PyObject* children, PyObject* dict) {
        if (PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return false;
        PyObject *key, *item;
        Py_ssize_t at = 0;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); ++i) {
            if (!PyDict_Next(dict, &at, &key, &item) || !equal(PyTuple_GET_ITEM(keys, i), key) ||
                !walk(PyTuple_GET_ITEM(children, i), item)) {
                return false;
            }
        }
        return true;
    }
};

nb::object transpose(nb::list rows, nb::handle structure, Py_ssize_t leaves, nb::handle open_other) {
    nb::list columns;
    for (Py_ssize_t i = 0; i < leaves; ++i) columns.append(nb::list());
    Splitter splitter(columns, open_other);
    for (nb::handle row : rows) {
        if (!splitter.split(structure.ptr(), row.ptr())) return nb::none();
    }
    return columns;
}

bool same_layout(PyArrayObject* a, PyArrayObject* b) {
    return PyArray_SAMESHAPE(a, b) &&
           (PyArray_DESCR(a) == PyArray_DESCR(b) ||
            (PyArray_TYPE(a) == PyArray_TYPE(b) && PyArray_EquivTypes(PyArray_DESCR(a), PyArray_DESCR(b))));
}

bool all_alike(nb::list items) {
    for (nb::handle item : items) {
        if (!is_plain_array(item.ptr()) || !same_layout(as_array(items[0]), as_array(item))) return false;
    }
    return items.size() > 0;
}

nb::object stack_arrays(nb::list items) {
    if (!all_alike(items) || PyArray_NDIM(as_array(items[0])) >= NPY_MAXDIMS) return nb::none();
    PyArrayObject* first = as_array(items[0]);
    npy_intp shape[NPY_MAXDIMS] = {static_cast<npy_intp>(items.size())};
    std::copy_n(PyArray_DIMS(first), PyArray_NDIM(first), shape + 1);
    nb::object stacked = new_array(PyArray_DESCR(first), PyArray_NDIM(first) + 1, shape);
    char* data = PyArray_BYTES(as_array(stacked));
    const npy_intp row_bytes = byte_count(first);
    const bool placed = is_placed(data);
    for (npy_intp i = 0; i < shape[0]; ++i) {
        copy_bytes_of(as_array(PyList_GET_ITEM(items.ptr(), i)), data + i * row_bytes, placed);
    }
    return stacked;
}

template <typename Visit>
void for_each_field(nb::list rows, Visit visit) {
    constexpr int kMostFields = 8;
    for (nb::handle row : rows) {
        if (PyDict_CheckExact(row.ptr()) && PyDict_GET_SIZE(row.ptr()) <= kMostFields) {
            PyObject *key, *field;
            for (Py_ssize_t at = 0; PyDict_Next(row.ptr(), &at, &key, &field);) visit(field);
        } else if (PyTuple_CheckExact(row.ptr()) && PyTuple_GET_SIZE(row.ptr()) <= kMostFields) {
            for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(row.ptr()); ++i) visit(PyTuple_GET_ITEM(row.ptr(), i));
        } else {
            visit(row.ptr());
        }
    }
}

// Shuffled rows are a chain of cache misses each. Level by level, the misses of many rows overlap.
void warm(nb::list rows) {
    for (nb::handle row : rows) {
        if (!PyDict_CheckExact(row.ptr())) continue;
        const char* table = reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(row.ptr())->ma_keys);
        __builtin_prefetch(table);
        __builtin_prefetch(table + 64);
    }
    for_each_field(rows, [](PyObject* field) {
        __builtin_prefetch(field);
        __builtin_prefetch(reinterpret_cast<char*>(field) + 64);
    });
    for_each_field(rows, [](PyObject* field) {
        if (!PyArray_CheckExact(field)) return;
        __builtin_prefetch(PyArray_DIMS(as_array(field)));
        for (int line = 0; line < 3; ++line) __builtin_prefetch(PyArray_BYTES(as_array(field)) + 64 * line);
    });
}

nb::list pick(nb::handle items, nb::handle positions) {
    const nb::object indices = vector_of(positions, NPY_INT64);
    const auto* at = static_cast<const int64_t*>(PyArray_DATA(as_array(indices)));
    nb::list picked;
    for (npy_intp i = 0; i < PyArray_DIM(as_array(indices), 0); ++i) {
        append(picked, checked(PySequence_GetItem(items.ptr(), at[i])));
    }
    warm(picked);
    return picked;
}

bool rows_are_contiguous(PyArrayObject* column) {
    npy_intp expected = PyArray_ITEMSIZE(column);
    for (int axis = PyArray_NDIM(column) - 1; axis > 0; --axis) {
        if (PyArray_DIM(column, axis) != 1 && PyArray_STRIDE(column, axis) != expected) return false;
        expected *= PyArray_DIM(column, axis);
    }
    return true;
}

// NumPy's `take` first copies the whole of a strided array, and its indexing is slow for short rows.
nb::object gather(nb::handle source, nb::handle positions) {
    PyArrayObject* column = as_array(source);
    if (!is_plain_array(source.ptr()) || !PyArray_NDIM(column) || !rows_are_contiguous(column)) {
        return checked(PyObject_GetItem(source.ptr(), positions.ptr()));
    }
    const nb::object indices = vector_of(positions, NPY_INT64);
    const auto* at = static_cast<const int64_t*>(PyArray_DATA(as_array(indices)));
    const npy_intp count = PyArray_DIM(as_array(indices), 0), length = PyArray_DIM(column, 0);
    if (std::any_of(at, at + count, [&](int64_t i) { return i < 0 || i >= length; })) throw nb::index_error();
    npy_intp shape[NPY_MAXDIMS];
    std::copy_n(PyArray_DIMS(column), PyArray_NDIM(column), shape);
    shape[0] = count;
    nb::object result = new_array(PyArray_DESCR(column), PyArray_NDIM(column), shape);
    if (!count) return result;
    const npy_intp row_bytes = byte_count(as_array(result)) / count;
    char* to = PyArray_BYTES(as_array(result));
    const char* first = PyArray_BYTES(column);
    const npy_intp stride = PyArray_STRIDE(column, 0);
    std::optional<nb::gil_scoped_release> unlocked;
    if (count * row_bytes >= kWorthReleasingTheGil) unlocked.emplace();
    constexpr npy_intp kAhead = 16;
    for (npy_intp i = 0; i < count; ++i) {
        if (i + kAhead < count) {
            __builtin_prefetch(first + at[i + kAhead] * stride);
            __builtin_prefetch(first + at[i + kAhead] * stride + row_bytes - 1);
        }
        std::memcpy(to + i * row_bytes, first + at[i] * stride, row_bytes);
    }
    return result;
}

void copy_into(nb::handle body, npy_intp offset, nb::handle source) {
    if (!is_plain_array(body.ptr()) || !PyArray_ISCARRAY(as_array(body)) || !is_plain_array(source.ptr())) {
        throw nb::type_error("expected plain arrays");
    }
    if (offset < 0 || byte_count(as_array(source)) > byte_count(as_array(body)) - offset) throw nb::index_error();
    copy_bytes_of(as_array(source), PyArray_BYTES(as_array(body)) + offset, true);
}

}  // namespace

void bind_columns(nb::module_& module) {
    using nb::literals::operator""_a;
    module.def("assemble", &assemble, "structure"_a.none(), "columns"_a, "count"_a, "copy"_a);
    module.def(
        "assemble_row",
        [](nb::handle structure, nb::list columns, Py_ssize_t index) { return Assembler(columns, false).row(structure.ptr(), index); },
        "structure"_a.none(), "columns"_a, "index"_a);
    module.attr("MAX_NESTING") = kMaxNesting;
    module.def("flatten", &flatten, "tree"_a.none(), "open_other"_a);
    module.def("transpose", &transpose, "rows"_a, "structure"_a.none(), "leaves"_a, "open_other"_a);
    module.def("is_plain_array", [](nb::handle value) { return is_plain_array(value.ptr()); }, "value"_a.none());
    module.def("all_alike", &all_alike);
    module.def("stack_arrays", &stack_arrays);
    module.def("copy_into", &copy_into);
    module.def("gather", &gather);
    module.def("pick", &pick);
    module.def("set_copying_threads", &set_copying_threads);
}

}  // namespace headrace
