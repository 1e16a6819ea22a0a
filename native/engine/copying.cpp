// Copies of arrays. One that is bound for another process bypasses the cache on most processors:
// its destination is seldom cached, and an ordinary store would first read it from memory.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "python.h"

namespace headrace {
namespace {

constexpr npy_intp kWorthStreaming = 1 << 17;
constexpr npy_intp kBytesPerThread = 1 << 22;
constexpr npy_intp kShortestRun = 256;
constexpr npy_intp kSmallestImage = 1 << 11;
constexpr npy_intp kMostChannels = 4;

#ifdef __x86_64__

using LineStreamer = void (*)(char* to, const char* from, size_t lines);

void stream_by_16(char* to, const char* from, size_t lines) {
#pragma GCC unroll 4
    for (size_t i = 0; i < 64 * lines; i += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
}

__attribute__((target("avx2"))) void stream_by_32(char* to, const char* from, size_t lines) {
#pragma GCC unroll 2
    for (size_t i = 0; i < 64 * lines; i += 32) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i)));
    }
}

__attribute__((target("avx512f"))) void stream_by_64(char* to, const char* from, size_t lines) {
    for (size_t i = 0; i < 64 * lines; i += 64) {
        _mm512_stream_si512(reinterpret_cast<__m512i*>(to + i), _mm512_loadu_si512(from + i));
    }
}

__attribute__((target("avx2"))) inline void store_line(char* to, const char* from) {
    for (size_t half : {0, 32}) {
        _mm256_store_si256(reinterpret_cast<__m256i*>(to + half), _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + half)));
    }
}

// Ordinary stores, to lines that were asked for before. The processor's own prefetcher follows each
// page by itself, so strands in several pages keep more lines under way than one would.
__attribute__((target("avx2,prfchw"))) void store_ahead(char* to, const char* from, size_t lines) {
    constexpr size_t kStrands = 4, kAhead = 512;
    const size_t strand = lines / kStrands * 64;
    for (size_t at = 0; at < strand; at += 64) {
        // The next call will most likely be as long, and go on where this one ends.
        const size_t ahead = at + kAhead < strand ? kAhead : kAhead + 64 * lines - strand;
#pragma GCC unroll 4
        for (size_t number = 0; number < kStrands; ++number) {
            const size_t i = at + number * strand;
            __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(to) + i + ahead), 1, 3);
            store_line(to + i, from + i);
        }
    }
    for (size_t i = kStrands * strand; i < 64 * lines; i += 64) store_line(to + i, from + i);
}

// A recent Xeon streams half again as fast when each store fills a whole cache line. Those of the
// Skylake family stream so slowly that ordinary stores are half again as fast.
const LineStreamer stream_lines = [] {
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake"))) return store_ahead;
    return __builtin_cpu_supports("avx512f") ? stream_by_64 : __builtin_cpu_supports("avx2") ? stream_by_32 : stream_by_16;
}();

void stream_bytes(char* to, const char* from, size_t count) {
    const size_t lead = std::min<size_t>(count, -reinterpret_cast<uintptr_t>(to) % 64);
    const size_t lines = (count - lead) / 64, done = lead + 64 * lines;
    std::memcpy(to, from, lead);
    stream_lines(to + lead, from + lead, lines);
    std::memcpy(to + done, from + done, count - done);
}

void finish_streaming() { _mm_sfence(); }

#else

void stream_bytes(char* to, const char* from, size_t count) { std::memcpy(to, from, count); }
void finish_streaming() {}

#endif

// The axes of an array that are left once those at its end which lie in one run are set aside.
struct Axes {
    const npy_intp *shape, *strides;
    int count;

    Axes inner() const { return {shape + 1, strides + 1, count - 1}; }
};

// Calls `copy(to, from)` for each part that spans the last `kept` axes, and has `bytes`.
template <typename Copy>
char* for_each_part(char* to, const char* from, Axes axes, int kept, npy_intp bytes, Copy copy) {
    if (axes.count == kept) {
        copy(to, from);
        return to + bytes;
    }
    for (npy_intp i = 0; i < *axes.shape; ++i) to = for_each_part(to, from + i * *axes.strides, axes.inner(), kept, bytes, copy);
    return to;
}

using RunCopier = void (*)(char* to, npy_intp to_step, const char* from, npy_intp from_step, npy_intp count);

template <size_t kRun>
void copy_runs(char* to, npy_intp to_step, const char* from, npy_intp from_step, npy_intp count) {
#pragma GCC unroll 4
    for (npy_intp i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kRun);
}

#ifdef __x86_64__
// A row of a mirrored RGB image, five pixels at a time. Each move takes along a byte of the sixth.
__attribute__((target("ssse3"))) void copy_mirrored_rgb(char* to, npy_intp, const char* from, npy_intp, npy_intp count) {
    const __m128i order = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0);
    for (; count > 5; count -= 5, to += 15, from -= 15) {
        const __m128i pixels = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from - 13));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi8(pixels, order));
    }
    copy_runs<3>(to, 3, from, -3, count);
}
#endif

RunCopier copier_for(npy_intp run, [[maybe_unused]] npy_intp to_step, [[maybe_unused]] npy_intp from_step) {
#ifdef __x86_64__
    if (run == 3 && to_step == 3 && from_step == -3 && __builtin_cpu_supports("ssse3")) return copy_mirrored_rgb;
#endif
    switch (run) {
        case 1: return copy_runs<1>;
        case 2: return copy_runs<2>;
        case 3: return copy_runs<3>;
        case 4: return copy_runs<4>;
        case 6: return copy_runs<6>;
        case 8: return copy_runs<8>;
        case 12: return copy_runs<12>;
        case 16: return copy_runs<16>;
        default: return nullptr;
    }
}

// NumPy makes a call for each row of the last axis. Where that is a pixel's channels, as in an
// image that is mirrored, thinned or turned from BGR to RGB, the calls cost ten times the copy.
bool copy_pixels(PyArrayObject* source, char* to, Axes axes, npy_intp run) {
    const int last = PyArray_NDIM(source) - 1;
    if (!axes.count || last < 1 || PyArray_DIM(source, last) > kMostChannels) return false;
    const bool by_channel = axes.count > last;
    const npy_intp channels = by_channel ? axes.shape[last] : 1, channel_step = by_channel ? axes.strides[last] : 0;
    const int along = axes.count - 1 - by_channel;
    const npy_intp pixels = axes.shape[along], pixel_step = axes.strides[along];
    const RunCopier copier = copier_for(run, channels * run, pixel_step);
    if (!copier) return false;
    std::optional<nb::gil_scoped_release> unlocked;
    if (byte_count(source) >= kWorthStreaming) unlocked.emplace();
    const npy_intp row_bytes = pixels * channels * run;
    for_each_part(to, PyArray_BYTES(source), axes, 1 + by_channel, row_bytes, [&](char* row, const char* from) {
        for (npy_intp i = 0; i < channels; ++i) copier(row + i * run, channels * run, from + i * channel_step, pixel_step, pixels);
    });
    return true;
}

// The axes of an array from `first_axis` on, as runs of bytes.
struct Runs {
    Axes axes;
    npy_intp bytes;

    Runs(PyArrayObject* array, int first_axis)
        : axes{PyArray_DIMS(array) + first_axis, PyArray_STRIDES(array) + first_axis, PyArray_NDIM(array) - first_axis},
          bytes(PyArray_ITEMSIZE(array)) {
        while (axes.count && (axes.shape[axes.count - 1] == 1 || axes.strides[axes.count - 1] == bytes)) {
            bytes *= axes.shape[--axes.count];
        }
    }

    void stream(char* to, const char* from) const {
        for_each_part(to, from, axes, 0, bytes, [&](char* part, const char* run) { stream_bytes(part, run, bytes); });
        finish_streaming();
    }
};

int copying_threads = 1;

// Calls `work` for each index below `count`. Each thread takes the next, so a slow one holds none up.
template <typename Work>
void share_out(npy_intp count, npy_intp threads, Work work) {
    std::atomic<npy_intp> next{0};
    const auto serve = [&] {
        for (npy_intp index; (index = next++) < count;) work(index);
    };
    std::vector<std::thread> helpers;
    try {
        while (npy_intp(helpers.size()) + 1 < threads) helpers.emplace_back(serve);
    } catch (const std::system_error&) {  // at a limit on threads, fewer will do
    }
    serve();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void set_copying_threads(int count) { copying_threads = count; }

nb::object placed_copies_of_rows(PyArrayObject* column) {
    if (PyArray_NDIM(column) < 2 || PyArray_DIM(column, 0) < 2) return nb::none();
    const npy_intp count = PyArray_DIM(column, 0), bytes = byte_count(column);
    const Runs runs(column, 1);
    if (bytes / count < kWorthStreaming || runs.bytes < kShortestRun) return nb::none();
    nb::list rows;
    std::vector<char*> places;
    for (npy_intp i = 0; i < count; ++i) {
        const nb::object row = new_array(PyArray_DESCR(column), PyArray_NDIM(column) - 1, PyArray_DIMS(column) + 1);
        if (!is_placed(places.emplace_back(PyArray_BYTES(as_array(row))))) return nb::none();
        append(rows, row);
    }
    const char* first = PyArray_BYTES(column);
    const npy_intp stride = PyArray_STRIDE(column, 0);
    {
        nb::gil_scoped_release unlocked;
        const npy_intp threads = std::min<npy_intp>({copying_threads, count, bytes / kBytesPerThread});
        share_out(count, threads, [&](npy_intp i) { runs.stream(places[i], first + i * stride); });
    }
    return rows;
}

void copy_bytes_of(PyArrayObject* source, char* to, bool for_another_process) {
    const Runs runs(source, 0);
    const Axes axes = runs.axes;
    const npy_intp run = runs.bytes, bytes = byte_count(source);
    if (for_another_process && bytes >= kWorthStreaming && run >= kShortestRun) {
        nb::gil_scoped_release unlocked;
        runs.stream(to, PyArray_BYTES(source));
    } else if (bytes < kWorthStreaming && (!axes.count || run >= kShortestRun)) {
        for_each_part(to, PyArray_BYTES(source), axes, 0, run, [&](char* part, const char* from) { std::memcpy(part, from, run); });
    } else if (bytes < kSmallestImage || !copy_pixels(source, to, axes, run)) {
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
