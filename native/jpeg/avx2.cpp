#ifdef __x86_64__

#include "kernels.h"

#define KERNEL __attribute__((target("avx2")))
#define STEP KERNEL __attribute__((always_inline)) inline

namespace headrace::jpeg {
namespace {

using Vector = __m256i;

STEP Vector load(const void* from) { return _mm256_loadu_si256(static_cast<const Vector*>(from)); }

// The transform.

STEP Vector weighted(Vector pairs, int32_t weights) { return _mm256_madd_epi16(pairs, _mm256_set1_epi32(weights)); }

// Eight side by side.
template <int kShift>
STEP void transform_lines(const Vector (&pairs)[4], int32_t rounding, Vector (&out)[8]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Vector level = _mm256_add_epi32(weighted(pairs[0], kWeights[i][0]), _mm256_set1_epi32(rounding));
    const Vector even = i < 2 ? _mm256_add_epi32(level, weighted(pairs[1], kWeights[i][1]))
                              : _mm256_sub_epi32(level, weighted(pairs[1], kWeights[3 - i][1]));
    const Vector odd = _mm256_add_epi32(weighted(pairs[2], kWeights[i][2]), weighted(pairs[3], kWeights[i][3]));
    out[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), kShift);
    out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), kShift);
  }
}

// From a vector for each row to a vector for each pair of columns.
STEP void turn(const Vector (&rows)[8], Vector (&pairs)[4]) {
  __m256 packed[4];
  for (int i = 0; i < 4; ++i) packed[i] = _mm256_castsi256_ps(_mm256_packs_epi32(rows[2 * i], rows[2 * i + 1]));
  const __m256 upper[] = {_mm256_shuffle_ps(packed[0], packed[1], 0x88), _mm256_shuffle_ps(packed[0], packed[1], 0xDD)};
  const __m256 lower[] = {_mm256_shuffle_ps(packed[2], packed[3], 0x88), _mm256_shuffle_ps(packed[2], packed[3], 0xDD)};
  for (int i = 0; i < 2; ++i) {
    pairs[i] = _mm256_castps_si256(_mm256_permute2f128_ps(upper[i], lower[i], 0x20));
    pairs[i + 2] = _mm256_castps_si256(_mm256_permute2f128_ps(upper[i], lower[i], 0x31));
  }
}

// Four columns as bytes, row after row.
STEP Vector by_rows(const Vector* columns) {
  static constexpr auto kTransposed = items_of<int8_t, 32>([](int i) { return i % 4 * 4 + i / 4 % 4; });
  const Vector bytes = _mm256_packus_epi16(_mm256_packs_epi32(columns[0], columns[1]), _mm256_packs_epi32(columns[2], columns[3]));
  return _mm256_shuffle_epi8(bytes, load(&kTransposed));
}

// Gives the sum of magnitudes in each column.
STEP Vector transform_block(Block& block, const Block& quantizers, uint8_t* to, size_t stride) {
  Vector pairs[4], lines[8], magnitudes = _mm256_setzero_si256();
  for (int i = 0; i < 4; ++i) {
    const Vector stored = load(block.values + 16 * i), scales = load(quantizers.values + 16 * i);
    _mm256_store_si256(reinterpret_cast<Vector*>(block.values) + i, _mm256_setzero_si256());
    pairs[i] = _mm256_mullo_epi16(stored, scales);
    magnitudes = _mm256_add_epi32(magnitudes, _mm256_madd_epi16(_mm256_abs_epi16(stored), scales));
  }
  transform_lines<kColumnShift>(pairs, kColumnRounding, lines);
  turn(lines, pairs);
  transform_lines<kRowShift>(pairs, kRowRounding, lines);
  const Vector left = by_rows(lines), right = by_rows(lines + 4);
  const Vector rows[] = {_mm256_unpacklo_epi32(left, right), _mm256_unpackhi_epi32(left, right)};
  for (size_t i = 0; i < 2; ++i) {
    store_two_rows(_mm256_castsi256_si128(rows[i]), to + 2 * i * stride, stride);
    store_two_rows(_mm256_extracti128_si256(rows[i], 1), to + (4 + 2 * i) * stride, stride);
  }
  return magnitudes;
}

KERNEL bool transform(Part* first, Part* last) {
  Vector largest = _mm256_setzero_si256();
  for (Part* part = first; part != last; ++part) {
    largest = _mm256_max_epi32(largest, transform_block(part->block, *part->quantizers, part->to, part->stride));
  }
  return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(kMostMagnitude)));
}

// Colour, for 32 pixels. Part 0 has 16 bits for the first eight of each sixteen, part 1 for the rest.

STEP Vector widened(const uint8_t* samples, int part) {
  const Vector zero = _mm256_setzero_si256();
  return part ? _mm256_unpackhi_epi8(load(samples), zero) : _mm256_unpacklo_epi8(load(samples), zero);
}

// Each pixel's sample three times and its next nearest once, all times `weight`.
STEP Vector blended(const uint8_t* samples, int part, int weight) {
  static constexpr auto kFirst = items_of<int8_t, 32>([](int i) { return chroma_sample(i / 2 % 8, i % 2); });
  static constexpr auto kRest = items_of<int8_t, 32>([](int i) { return chroma_sample(8 + i / 2 % 8, i % 2); });
  const Vector around = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(samples + 7), reinterpret_cast<const __m128i*>(samples - 1));
  return _mm256_maddubs_epi16(_mm256_shuffle_epi8(around, load(part ? &kRest : &kFirst)), _mm256_set1_epi16(3 * weight | weight << 8));
}

STEP Vector rounded(Vector sixteenths, int down) {
  return _mm256_srai_epi16(_mm256_add_epi16(sixteenths, _mm256_set1_epi32(chroma_rounding(down))), 4);
}

template <int kAcross, int kDown>
STEP Vector chroma_at(Chroma rows, size_t x, int part, bool swapped) {
  if (kAcross == 1) return _mm256_sub_epi16(widened(rows.near + x, part), _mm256_set1_epi16(128));
  return rounded(_mm256_add_epi16(blended(rows.near + x / 2, part, swapped ? 1 : 3), blended(rows.far + x / 2, part, swapped ? 3 : 1)), kDown);
}

STEP Vector towards_green(Vector blue, Vector red) {
  Vector halves[] = {_mm256_unpacklo_epi16(blue, red), _mm256_unpackhi_epi16(blue, red)};
  for (Vector& half : halves) half = _mm256_srai_epi32(weighted(half, kTowardsGreen), 14);
  return _mm256_mulhrs_epi16(_mm256_packs_epi32(halves[0], halves[1]), _mm256_set1_epi16(1 << 14));  // halves, and rounds
}

// Sixteen pixels are packed into three sources: each part's red and green, and then all blue.
// By order of channels, third of the pixels' bytes and source: where each byte is, if it is there.
alignas(32) constexpr auto kInterleaving = items_of<int8_t, 2 * 9 * 32>([](int i) {
  const int byte = i / 96 % 3 * 16 + i % 16, pixel = byte / 3, channel = i < 9 * 32 ? byte % 3 : 2 - byte % 3;
  if (i / 32 % 3 != (channel == 2 ? 2 : pixel / 8)) return -1;
  return channel == 2 ? pixel : 8 * channel + pixel % 8;
});

struct Colours {
  Vector blue[2], red[2];
};

template <int kAcross, int kDown>
STEP Colours colours_at(const Samples& row, size_t x, bool swapped = false) {
  Colours colours;
  for (int part = 0; part < 2; ++part) {
    colours.blue[part] = chroma_at<kAcross, kDown>(row.blue, x, part, swapped);
    colours.red[part] = chroma_at<kAcross, kDown>(row.red, x, part, swapped);
  }
  return colours;
}

struct Packed {
  Vector sources[3];
};

STEP Packed packed(const uint8_t* lumas, const Colours& colours) {
  Packed pixels;
  Vector blues[2];
  for (int part = 0; part < 2; ++part) {
    const Vector luma = widened(lumas, part), blue = colours.blue[part], red = colours.red[part];
    const Vector reds = _mm256_add_epi16(luma, _mm256_mulhrs_epi16(_mm256_add_epi16(red, red), _mm256_set1_epi16(kTowardsRed)));
    pixels.sources[part] = _mm256_packus_epi16(reds, _mm256_add_epi16(luma, towards_green(blue, red)));
    blues[part] = _mm256_add_epi16(luma, _mm256_mulhrs_epi16(_mm256_add_epi16(blue, blue), _mm256_set1_epi16(kTowardsBlue)));
  }
  pixels.sources[2] = _mm256_packus_epi16(blues[0], blues[1]);
  return pixels;
}

STEP void store(const Packed& pixels, const int8_t* order, uint8_t* to) {
  for (int third = 0; third < 3; ++third) {
    Vector bytes = _mm256_setzero_si256();
    for (int source = 0; source < 3; ++source) {
      if (source < 2 && third == 2 - 2 * source) continue;  // a part does not reach the far third
      bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(pixels.sources[source], load(order + 96 * third + 32 * source)));
    }
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(to + 48) + third, reinterpret_cast<__m128i*>(to) + third, bytes);
  }
}

// Chroma is worked out a step ahead, so that its long chain of instructions runs beside the stores.
template <int kAcross, int kDown>
KERNEL void colour(const Samples& samples, size_t start, size_t stop, uint8_t* to, bool blue_first) {
  const Samples row = samples;
  const int8_t* order = &kInterleaving[9 * 32 * blue_first];
  Colours colours = colours_at<kAcross, kDown>(row, start);
  for (size_t x = start; x < stop; to += 96) {
    const Packed pixels = packed(row.luma + x, colours);
    if ((x += 32) < stop) colours = colours_at<kAcross, kDown>(row, x);
    store(pixels, order, to);
  }
}

KERNEL void colour_twins(const Samples& samples, const uint8_t* lower_luma, size_t stop, uint8_t* to, size_t stride, bool blue_first) {
  const Samples row = samples;
  const int8_t* order = &kInterleaving[9 * 32 * blue_first];
  for (size_t x = 0; x < stop; x += 32, to += 96) {
    const Colours upper = colours_at<2, 2>(row, x), lower = colours_at<2, 2>(row, x, true);
    const Packed above = packed(row.luma + x, upper), below = packed(lower_luma + x, lower);
    store(above, order, to);
    store(below, order, to + stride);
  }
}

}  // namespace

const Kernels kAvx2{"avx2", transform, {colour<1, 1>, colour<2, 1>, colour<2, 2>}, colour_twins};

}  // namespace headrace::jpeg

#endif
