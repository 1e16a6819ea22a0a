// Copies of arrays. One that is bound for another process bypasses the cache where the processor
// allows: its destination is seldom cached, and an ordinary store would first read it from memory.
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "python.h"

namespace headrace {
namespace {

constexpr npy_intp kWorthStreaming = 1 << 17;
constexpr npy_intp kShortestRun = 256;

void stream_bytes(char* to, const char* from, size_t count) {
#ifdef __SSE2__
    const size_t lead = -reinterpret_cast<uintptr_t>(to) % 64;
    std::memcpy(to, from, lead);
    size_t done = lead;
    for (; done + 64 <= count; done += 64) {
        for (size_t i = done; i < done + 64; i += 16) {
            _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
        }
    }
    std::memcpy(to + done, from + done, count - done);
#else
    std::memcpy(to, from, count);
#endif
}

char* stream_axes(char* to, const char* from, const npy_intp* shape, const npy_intp* strides, int axes, npy_intp run) {
    if (!axes) {
        stream_bytes(to, from, run);
        return to + run;
    }
    for (npy_intp i = 0; i < *shape; ++i) to = stream_axes(to, from + i * *strides, shape + 1, strides + 1, axes - 1, run);
    return to;
}

}  // namespace

void copy_bytes_of(PyArrayObject* source, char* to, bool for_another_process) {
    int axes = PyArray_NDIM(source);
    npy_intp run = PyArray_ITEMSIZE(source);
    while (axes && (PyArray_DIM(source, axes - 1) == 1 || PyArray_STRIDE(source, axes - 1) == run)) {
        run *= PyArray_DIM(source, --axes);
    }
    const npy_intp bytes = byte_count(source);
    if (for_another_process && bytes >= kWorthStreaming && run >= kShortestRun) {
        nb::gil_scoped_release unlocked;
        stream_axes(to, PyArray_BYTES(source), PyArray_DIMS(source), PyArray_STRIDES(source), axes, run);
#ifdef __SSE2__
        _mm_sfence();
#endif
    } else if (!axes && bytes < kWorthStreaming) {
        std::memcpy(to, PyArray_DATA(source), bytes);
    } else {
        const nb::object target = new_array(PyArray_DESCR(source), PyArray_NDIM(source), PyArray_DIMS(source), to);
        if (PyArray_CopyInto(as_array(target), source) < 0) throw nb::python_error();
    }
}

nb::object copy_of(PyArrayObject* source) {
    nb::object copy = new_array(PyArray_DESCR(source), PyArray_NDIM(source), PyArray_DIMS(source));
    char* data = PyArray_BYTES(as_array(copy));
    copy_bytes_of(source, data, is_placed(data));
    return copy;
}

PyArrayObject* sole_owner(PyArrayObject* array) {
    if (Py_REFCNT(array) != 1 || !PyArray_ISONESEGMENT(array)) return nullptr;
    PyObject* base = PyArray_BASE(array);
    if (!base || !PyArray_Check(base)) return array;
    const bool whole = PyArray_DATA(as_array(base)) == PyArray_DATA(array) && byte_count(as_array(base)) == byte_count(array);
    return whole && Py_REFCNT(base) == 1 ? as_array(base) : nullptr;
}

}  // namespace headrace
