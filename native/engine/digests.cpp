// Digests of Python values, which tell whether data is still what it was. They are quick, and no
// defence against an adversary. Saved states hold sampled digests, so those must never change.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "python.h"

namespace headrace {
namespace {

// A sampled digest reads this much of each buffer and of each container, and goes this deep.
constexpr size_t kSampledWords = 32, kSampledItems = 32;
constexpr int kSampledDepth = 6;

constexpr uint64_t kOdd = 0x9E3779B97F4A7C15, kOther = 0xD1B54A32D192ED03;

// For any one word this permutes the states, so a change in a single word always shows.
inline uint64_t absorb(uint64_t state, uint64_t word) {
    state = (state ^ word) * kOdd;
    return (state ^ (state >> 29)) * kOther + 1;
}

inline uint64_t word_at(const char* data) {
    uint64_t word;
    std::memcpy(&word, data, sizeof word);
    return word;
}

uint64_t of_all_bytes(const char* data, size_t size) {
    constexpr size_t kLanes = 8;  // independent, so that the processor overlaps them
    uint64_t state = size;
    if (size >= 8 * kLanes) {
        uint64_t lanes[kLanes] = {};
        for (; size >= 8 * kLanes; data += 8 * kLanes, size -= 8 * kLanes) {
            for (size_t i = 0; i < kLanes; ++i) lanes[i] = absorb(lanes[i], word_at(data + 8 * i));
        }
        for (const uint64_t lane : lanes) state = absorb(state, lane);
    }
    for (; size >= 8; data += 8, size -= 8) state = absorb(state, word_at(data));
    uint64_t tail = 0;
    for (size_t i = 0; i < size; ++i) tail = tail << 8 | uint8_t(data[i]);
    return absorb(state, tail);
}

uint64_t of_some_bytes(const char* data, size_t size) {
    if (size <= 8 * kSampledWords) return of_all_bytes(data, size);
    uint64_t state = size;
    for (size_t i = 0; i < kSampledWords; ++i) {
        state = absorb(state, word_at(data + i * (size - 8) / (kSampledWords - 1)));
    }
    return state;
}

enum Tag : uint64_t { kNone = 1, kInt, kFloat, kText, kBytes, kList, kTuple, kDict, kArray, kDescribed };

// `describe` gives a stand-in, made of the built-in kinds, for a value of any other kind. If that
// is the value's own `__dict__`, it is not asked again about the same class.
class Digester {
public:
    Digester(nb::handle describe, bool sampled, int path_parts = 0)
        : describe_(describe), sampled_(sampled), path_parts_(path_parts) {}

    uint64_t of(PyObject* value, int depth = 0) {
        if (PyUnicode_CheckExact(value)) return of_text(value);
        if (PyFloat_CheckExact(value)) {
            const double number = PyFloat_AS_DOUBLE(value);
            return absorb(kFloat, word_at(reinterpret_cast<const char*>(&number)));
        }
        if (PyLong_CheckExact(value) || PyBool_Check(value)) {
            int overflow;
            const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
            if (overflow) return of_text(checked(PyNumber_ToBase(value, 16)).ptr());
            return absorb(absorb(kInt, PyBool_Check(value)), number);
        }
        if (value == Py_None) return kNone;
        if (PyBytes_CheckExact(value)) return absorb(kBytes, of_bytes(PyBytes_AS_STRING(value), Py_SIZE(value)));
        if (sampled_) return depth > kSampledDepth ? 0 : of_compound(value, depth);
        if (depth > kMaxNesting) throw nb::value_error("the value is nested too deeply");
        if (Py_REFCNT(value) == 1) return of_compound(value, depth);
        // Something that many elements refer to is read once, and a cycle ends here.
        const auto [entry, is_new] = known_.try_emplace(value, Known{nb::borrow(value), uint64_t(depth)});
        uint64_t& digest = entry->second.digest;  // unlike the iterator, it survives a rehash
        if (is_new) digest = of_compound(value, depth);
        return digest;
    }

private:
    struct Known {
        nb::object value;
        uint64_t digest;
    };

    nb::handle describe_;
    bool sampled_;
    int path_parts_;
    std::unordered_map<PyObject*, Known> known_;
    std::unordered_set<PyTypeObject*> plain_types_;

    uint64_t of_bytes(const char* data, size_t size) const {
        return sampled_ ? of_some_bytes(data, size) : of_all_bytes(data, size);
    }

    uint64_t of_text(PyObject* text) const {
        const auto* data = static_cast<const char*>(PyUnicode_DATA(text));
        const int width = PyUnicode_KIND(text);
        const Py_ssize_t length = PyUnicode_GET_LENGTH(text);
        if (!path_parts_) return absorb(kText, of_bytes(data, length * width));
        uint64_t state = kText;
        int parts = path_parts_;
        for (Py_ssize_t i = length - 1; i >= 0 && length - i <= Py_ssize_t(8 * kSampledWords); --i) {
            const Py_UCS4 character = PyUnicode_READ(width, data, i);
            if (character == '/' && --parts == 0) break;
            state = (state + character) * kOdd;
        }
        return absorb(state, 0);
    }

    uint64_t of_compound(PyObject* value, int depth) {
        const nb::object held = nb::borrow(value);
        if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) return of_items(value, depth);
        if (PyDict_CheckExact(value)) return of_dict(value, depth);
        if (is_plain_array(value)) return of_array(as_array(value));
        if (is_immutable(value)) {  // a NumPy scalar
            return of_array(as_array(checked(PyArray_FromScalar(value, nullptr))));
        }
        if (plain_types_.count(Py_TYPE(value))) return of_attributes(value, depth);
        const nb::object described = describe_(held);
        if (!sampled_ && PyDict_CheckExact(described.ptr()) && described.is(nb::getattr(held, "__dict__", nb::none()))) {
            plain_types_.insert(Py_TYPE(value));
            return of_attributes(value, depth);
        }
        return absorb(kDescribed, of(described.ptr(), depth + 1));
    }

    uint64_t of_attributes(PyObject* value, int depth) {
        const nb::object attributes = checked(PyObject_GenericGetDict(value, nullptr));
        return absorb(uintptr_t(Py_TYPE(value)), of_dict(attributes.ptr(), depth + 1));
    }

    uint64_t of_items(PyObject* items, int depth) {
        uint64_t state = absorb(PyList_CheckExact(items) ? kList : kTuple, Py_SIZE(items));
        const Py_ssize_t step = sampled_ ? 1 + Py_SIZE(items) / kSampledItems : 1;
        for (Py_ssize_t i = 0; i < Py_SIZE(items); i += step) {
            state = absorb(state, of(PySequence_Fast_GET_ITEM(items, i), depth + 1));
        }
        return state;
    }

    // A sampled digest ignores the order of the keys, which may have come from a set.
    uint64_t of_dict(PyObject* dict, int depth) {
        uint64_t state = kDict;
        PyObject *key, *item;
        for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &item);) {
            const uint64_t name = of(key, depth + 1);
            const uint64_t entry = absorb(absorb(kDict, name), of(item, depth + 1));
            state = sampled_ ? state + entry : absorb(state, entry);
        }
        return state;
    }

    uint64_t of_array(PyArrayObject* array) {
        PyArray_Descr* dtype = PyArray_DESCR(array);
        uint64_t state = absorb(absorb(kArray, dtype->kind), dtype->byteorder == '>');
        for (int axis = 0; axis < PyArray_NDIM(array); ++axis) state = absorb(state, PyArray_DIM(array, axis));
        if (sampled_ && dtype->kind == 'V') return state;  // the gaps between fields hold anything
        nb::object copy;
        if (!PyArray_IS_C_CONTIGUOUS(array)) array = as_array(copy = copy_of(array));
        return absorb(state, of_bytes(PyArray_BYTES(array), byte_count(array)));
    }
};

uint64_t digest(nb::handle value, nb::handle describe) { return Digester(describe, false).of(value.ptr()); }

nb::object sampled_digests(nb::handle items, nb::handle describe, int path_parts) {
    const nb::object sequence = checked(PySequence_Tuple(items.ptr()));
    npy_intp count = Py_SIZE(sequence.ptr());
    nb::object result = checked(PyArray_SimpleNew(1, &count, NPY_UINT64));
    auto* out = static_cast<uint64_t*>(PyArray_DATA(as_array(result)));
    Digester digester(describe, true, path_parts);
    for (npy_intp i = 0; i < count; ++i) out[i] = digester.of(PyTuple_GET_ITEM(sequence.ptr(), i));
    return result;
}

// Each digest covers `before` and all items so far. It has 48 bits, to be short and exact as JSON.
nb::object running_digests(nb::list items, nb::handle describe, uint64_t before) {
    npy_intp count = PyList_GET_SIZE(items.ptr());
    nb::object result = checked(PyArray_SimpleNew(1, &count, NPY_INT64));
    auto* out = static_cast<int64_t*>(PyArray_DATA(as_array(result)));
    Digester digester(describe, true, 1);  // A folder may have moved since.
    for (npy_intp i = 0; i < count; ++i) out[i] = before = absorb(before, digester.of(items[i].ptr())) >> 16;
    return result;
}

uint64_t identities(nb::handle container) {
    PyObject* object = container.ptr();
    if (PyList_Check(object) || PyTuple_Check(object)) {
        const auto* addresses = reinterpret_cast<const char*>(PySequence_Fast_ITEMS(object));
        return of_all_bytes(addresses, Py_SIZE(object) * sizeof(PyObject*));
    }
    if (!PyDict_Check(object)) throw nb::type_error("expected a list, a tuple or a dict");
    uint64_t state = 0;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &item);) state = (state + uintptr_t(item)) * kOdd;
    return state;
}

}  // namespace

void bind_digests(nb::module_& module) {
    using nb::literals::operator""_a;
    module.def("digest", &digest, "value"_a.none(), "describe"_a);
    module.def("sampled_digests", &sampled_digests);
    module.def("running_digests", &running_digests);
    module.def("identities", &identities);
}

}  // namespace headrace
