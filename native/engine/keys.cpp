// Hashes and the keyed permutation. Saved states depend on every value computed here.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "python.h"

namespace headrace {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr uint64_t kExtended = uint64_t{1} << 63;
constexpr uint64_t kFiller = ~uint64_t{0};

// The finaliser of SplitMix64, a bijection.
uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
}

uint64_t mix(uint64_t state, uint64_t value) {
    return scramble(scramble(state + kGolden) + (value + 1) * kGolden);
}

// One number, or one for each element.
class Operand {
public:
    explicit Operand(nb::handle value) {
        if (PyLong_Check(value.ptr())) {
            single_ = nb::cast<uint64_t>(value);
        } else {
            array_ = vector_of(value, NPY_UINT64);
            values_ = static_cast<const uint64_t*>(PyArray_DATA(as_array(array_)));
        }
    }
    npy_intp size() const { return values_ ? PyArray_DIM(as_array(array_), 0) : -1; }
    uint64_t operator[](npy_intp i) const { return values_ ? values_[i] : single_; }

private:
    nb::object array_;
    const uint64_t* values_ = nullptr;
    uint64_t single_ = 0;
};

nb::object mix_each(nb::handle states, nb::handle values, uint64_t flag) {
    const Operand a(states), b(values);
    npy_intp count = std::max(a.size(), b.size());
    if (count < 0 || (a.size() >= 0 && b.size() >= 0 && a.size() != b.size())) {
        throw nb::value_error("expected an array and a number, or two arrays of one length");
    }
    nb::object result = checked(PyArray_SimpleNew(1, &count, NPY_UINT64));
    auto* out = static_cast<uint64_t*>(PyArray_DATA(as_array(result)));
    for (npy_intp i = 0; i < count; ++i) {
        out[i] = flag && a[i] == kFiller ? kFiller : mix(a[i], b[i]) | flag;
    }
    return result;
}

// A Feistel network over a few bits reaches few permutations, so small sizes are shuffled outright.
constexpr uint64_t kLargestTable = 1024;

void permute_by_table(const int64_t* in, int64_t* out, npy_intp count, uint64_t size, uint64_t seed) {
    uint16_t table[kLargestTable];
    std::iota(table, table + size, uint16_t{0});
    for (uint64_t i = size; i > 1; --i) {
        std::swap(table[i - 1], table[((mix(seed, i) >> 16) * i) >> 48]);
    }
    for (npy_intp i = 0; i < count; ++i) out[i] = table[in[i]];
}

class Feistel {
public:
    Feistel(uint64_t size, uint64_t seed) {
        const int bits = 64 - __builtin_clzll(size - 1);
        low_bits_ = bits / 2;
        high_bits_ = bits - low_bits_;
        for (int round = 0; round < kRounds; ++round) keys_[round] = mix(seed, round);
    }

    // A bijection of the numbers below the next power of two.
    uint64_t operator()(uint64_t x) const {
        uint64_t high = x >> low_bits_, low = x & ((uint64_t{1} << low_bits_) - 1);
        for (int round = 0; round < kRounds; round += 2) {
            high ^= scramble(low + keys_[round]) >> (64 - high_bits_);
            low ^= scramble(high + keys_[round + 1]) >> (64 - low_bits_);
        }
        return high << low_bits_ | low;
    }

private:
    static constexpr int kRounds = 6;
    int low_bits_, high_bits_;
    uint64_t keys_[kRounds];
};

void permute_by_feistel(const int64_t* in, int64_t* out, npy_intp count, uint64_t size, uint64_t seed) {
    const Feistel feistel(size, seed);
    // A result out of range goes through again. Doing so in sweeps spares the branch predictor.
    constexpr npy_intp kSweep = 256;
    for (npy_intp start = 0; start < count; start += kSweep) {
        npy_intp pending[kSweep];
        npy_intp left = std::min(kSweep, count - start);
        std::iota(pending, pending + left, start);
        std::copy(in + start, in + start + left, out + start);
        while (left) {
            for (npy_intp i = 0; i < left; ++i) out[pending[i]] = feistel(out[pending[i]]);
            npy_intp still = 0;
            for (npy_intp i = 0; i < left; ++i) {
                pending[still] = pending[i];
                still += static_cast<uint64_t>(out[pending[i]]) >= size;
            }
            left = still;
        }
    }
}

nb::object permute(nb::handle positions, uint64_t size, uint64_t seed) {
    nb::object input = vector_of(positions, NPY_INT64);
    npy_intp count = PyArray_DIM(as_array(input), 0);
    const auto* in = static_cast<const int64_t*>(PyArray_DATA(as_array(input)));
    if (std::any_of(in, in + count, [&](int64_t x) { return static_cast<uint64_t>(x) >= size; })) {
        throw nb::index_error("a position is outside the permutation");
    }
    nb::object result = checked(PyArray_SimpleNew(1, &count, NPY_INT64));
    auto* out = static_cast<int64_t*>(PyArray_DATA(as_array(result)));
    (size <= kLargestTable ? permute_by_table : permute_by_feistel)(in, out, count, size, seed);
    return result;
}

}  // namespace

void bind_keys(nb::module_& module) {
    module.def("mix", &mix);
    module.def("mix_each", [](nb::handle a, nb::handle b) { return mix_each(a, b, 0); });
    module.def("extend_keys", [](nb::handle a, nb::handle b) { return mix_each(a, b, kExtended); });
    module.def("permute", &permute);
}

}  // namespace headrace
