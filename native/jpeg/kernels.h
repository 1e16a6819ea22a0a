// The steps that work on many samples at once, for each family of processors. Only their functions
// are compiled for its instructions, so the module loads on any.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "block.h"

namespace headrace::jpeg {

// The two rows of one kind of chroma that a row of pixels lies between. Where chroma is thinned,
// each has its first and its last sample repeated beyond its ends.
struct Chroma {
  const uint8_t *near, *far;
};

// A block of a unit, and where its samples go.
struct Part {
  Block block;
  const Block* quantizers;
  uint8_t* to;
  size_t stride;
};

struct Samples {
  const uint8_t* luma;
  Chroma blue, red;
};

// Makes the pixels of a row from `start` to `stop`, which are multiples of `kPixelsAtOnce`.
using Colourer = void (*)(const Samples& row, size_t start, size_t stop, uint8_t* to, bool blue_first);

// The same for two rows of 4:2:0 that lie between the same rows of chroma, and so share much work.
using TwinColourer = void (*)(const Samples& upper, const uint8_t* lower_luma, size_t stop, uint8_t* to, size_t stride, bool blue_first);

constexpr size_t kPixelsAtOnce = 64;

struct Kernels {
  const char* name;
  // Writes each block's samples and clears it. False if any is beyond `kMostMagnitude`.
  bool (*transform)(Part* first, Part* last);
  Colourer colourers[3];  // for 4:4:4, 4:2:2 and 4:2:0
  TwinColourer colour_twins;  // may be null
};

extern const Kernels kAvx2, kAvx512;

// A pixel's chroma is 9, 3, 3 and 1 sixteenths of the four nearest samples, less 128. Even and odd
// pixels round differently, so that neither way prevails.
constexpr int32_t chroma_rounding(int down) {
  return two_weights((down == 2 ? 8 : 4) - 128 * 16, (down == 2 ? 7 : 8) - 128 * 16);
}

// 1.402 and 1.772 times 2^14, which round all 256 values as libjpeg's weights do.
constexpr int16_t kTowardsRed = 22971, kTowardsBlue = 29033;
// -0.34414 and -0.71414 times 2^15, for blue and red chroma.
constexpr int32_t kTowardsGreen = two_weights(-11277, -23401);

#ifdef __x86_64__
inline void store_two_rows(__m128i rows, uint8_t* to, size_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(to + stride), _mm_castsi128_ps(rows));
}
#endif

// A constant vector whose item `i` is `make(i)`.
template <typename Item, size_t kBytes, typename Make>
constexpr auto items_of(Make make) {
  std::array<Item, kBytes / sizeof(Item)> items{};
  for (size_t i = 0; i < items.size(); ++i) items[i] = make(int(i));
  return items;
}

// Of pixel `x`, the sample of thinned chroma that it lies in and then the next nearest, counted
// from one before the first.
constexpr int chroma_sample(int x, bool next_nearest) { return 1 + x / 2 + next_nearest * (x % 2 ? 1 : -1); }

}  // namespace headrace::jpeg
