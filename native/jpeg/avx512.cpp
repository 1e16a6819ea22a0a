#ifdef __x86_64__

#include "kernels.h"

#define KERNEL __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vnni")))
#define STEP KERNEL __attribute__((always_inline)) inline

namespace headrace::jpeg {
namespace {

using Vector = __m512i;

STEP Vector load(const void* from) { return _mm512_loadu_si512(from); }

// The transform. A vector has two pairs of frequencies, or two samples, of eight lines.

// For samples `2 * twos` and the next, from pairs `2 * kind` and the next, as they lie or swapped.
alignas(64) constexpr auto kTwoSamples = items_of<int32_t, 8 * 64>([](int i) {
  const int twos = i / 64, kind = i / 32 % 2, swapped = i / 16 % 2, half = i / 8 % 2;
  return kWeights[2 * twos + half][2 * kind + (half ^ swapped)];
});

// Gives samples 0 to 3 and 7 to 4, in 16 bits.
template <int kShift>
STEP void transform_lines(const Vector (&pairs)[2], int32_t rounding, Vector (&out)[2]) {
  Vector sums[2][2];
  for (int kind = 0; kind < 2; ++kind) {
    const Vector swapped = _mm512_shuffle_i64x2(pairs[kind], pairs[kind], 0x4E);
    for (int twos = 0; twos < 2; ++twos) {
      const int32_t* weights = &kTwoSamples[64 * twos + 32 * kind];
      const Vector first = kind ? _mm512_madd_epi16(pairs[kind], load(weights))
                                : _mm512_dpwssd_epi32(_mm512_set1_epi32(rounding), pairs[kind], load(weights));
      sums[kind][twos] = _mm512_dpwssd_epi32(first, swapped, load(weights + 16));
    }
  }
  Vector early[2], late[2];
  for (int twos = 0; twos < 2; ++twos) {
    early[twos] = _mm512_srai_epi32(_mm512_add_epi32(sums[0][twos], sums[1][twos]), kShift);
    late[twos] = _mm512_srai_epi32(_mm512_sub_epi32(sums[0][twos], sums[1][twos]), kShift);
  }
  out[0] = _mm512_packs_epi32(early[0], early[1]);
  out[1] = _mm512_packs_epi32(late[0], late[1]);
}

// Where `transform_lines` puts a sample of a line, in units of 16 bits.
constexpr int place_of(int sample, int line) {
  const int folded = sample < 4 ? sample : 7 - sample;
  return sample / 4 * 32 + folded % 2 * 16 + line / 4 * 8 + folded / 2 * 4 + line % 4;
}

alignas(64) constexpr auto kTurned = items_of<int32_t, 2 * 64>([](int i) { return place_of(i % 8, i / 8 * 2) / 2; });

// For the bytes of both vectors, which packing takes eight at a time from each in turn.
alignas(64) constexpr auto kByRows = items_of<int8_t, 64>([](int i) {
  const int place = place_of(i % 8, i / 8);
  return place % 32 / 8 * 16 + place / 32 * 8 + place % 8;
});

// Gives the sum of magnitudes in each column.
STEP Vector transform_block(Block& block, const Block& quantizers, uint8_t* to, size_t stride) {
  Vector pairs[2], lines[2], magnitudes = _mm512_setzero_si512();
  for (int i = 0; i < 2; ++i) {
    const Vector stored = load(block.values + 32 * i), scales = load(quantizers.values + 32 * i);
    _mm512_store_si512(block.values + 32 * i, _mm512_setzero_si512());
    pairs[i] = _mm512_mullo_epi16(stored, scales);
    magnitudes = _mm512_dpwssd_epi32(magnitudes, _mm512_abs_epi16(stored), scales);
  }
  transform_lines<kColumnShift>(pairs, kColumnRounding, lines);
  for (int i = 0; i < 2; ++i) pairs[i] = _mm512_permutex2var_epi32(lines[0], load(&kTurned[16 * i]), lines[1]);
  transform_lines<kRowShift>(pairs, kRowRounding, lines);
  const Vector rows = _mm512_permutexvar_epi8(load(&kByRows), _mm512_packus_epi16(lines[0], lines[1]));
  store_two_rows(_mm512_castsi512_si128(rows), to, stride);
  store_two_rows(_mm512_extracti32x4_epi32(rows, 1), to + 2 * stride, stride);
  store_two_rows(_mm512_extracti32x4_epi32(rows, 2), to + 4 * stride, stride);
  store_two_rows(_mm512_extracti32x4_epi32(rows, 3), to + 6 * stride, stride);
  return _mm512_add_epi32(magnitudes, _mm512_shuffle_i64x2(magnitudes, magnitudes, 0x4E));
}

KERNEL bool transform(Part* first, Part* last) {
  Vector largest = _mm512_setzero_si512();
  for (Part* part = first; part != last; ++part) {
    largest = _mm512_max_epi32(largest, transform_block(part->block, *part->quantizers, part->to, part->stride));
  }
  return !_mm512_cmpgt_epi32_mask(largest, _mm512_set1_epi32(kMostMagnitude));
}

// Colour, for 64 pixels. Part 0 has 16 bits for the first eight of each sixteen, part 1 for the rest.

STEP Vector widened(const uint8_t* samples, int part) {
  const Vector zero = _mm512_setzero_si512();
  return part ? _mm512_unpackhi_epi8(load(samples), zero) : _mm512_unpacklo_epi8(load(samples), zero);
}

alignas(64) constexpr auto kNearest = items_of<int8_t, 2 * 64>([](int i) {
  return chroma_sample(i % 64 / 16 * 16 + i / 64 * 8 + i / 2 % 8, i % 2);
});

STEP Vector blended(const uint8_t* samples, int part, int weight) {
  const Vector nearest = _mm512_permutexvar_epi8(load(&kNearest[64 * part]), load(samples - 1));
  return _mm512_maddubs_epi16(nearest, _mm512_set1_epi16(3 * weight | weight << 8));
}

template <int kAcross, int kDown>
STEP Vector chroma_at(Chroma rows, size_t x, int part) {
  if (kAcross == 1) return _mm512_sub_epi16(widened(rows.near + x, part), _mm512_set1_epi16(128));
  const Vector sum = _mm512_add_epi16(blended(rows.near + x / 2, part, 3), blended(rows.far + x / 2, part, 1));
  return _mm512_srai_epi16(_mm512_add_epi16(sum, _mm512_set1_epi32(chroma_rounding(kDown))), 4);
}

STEP Vector towards_green(Vector blue, Vector red) {
  Vector halves[] = {_mm512_unpacklo_epi16(blue, red), _mm512_unpackhi_epi16(blue, red)};
  for (Vector& half : halves) {
    half = _mm512_srai_epi32(_mm512_dpwssd_epi32(_mm512_set1_epi32(1 << 14), half, _mm512_set1_epi32(kTowardsGreen)), 15);
  }
  return _mm512_packs_epi32(halves[0], halves[1]);
}

// Byte `i` of a third of the pixels' bytes is of channel (third + i) % 3. So each channel has one
// byte at each `i`, and once it is there the thirds need only be blended.
alignas(64) constexpr auto kSpread = items_of<int8_t, 3 * 64>([](int i) {
  const int channel = i / 64, byte = i % 64, third = (channel + 3 - byte % 3) % 3;
  return (64 * third + byte) / 3;
});
constexpr uint64_t kEveryThird[] = {0x9249249249249249, 0x2492492492492492, 0x4924924924924924};

template <int kAcross, int kDown>
KERNEL void colour(const Samples& samples, size_t start, size_t stop, uint8_t* to, bool blue_first) {
  const Samples row = samples;
  for (size_t x = start; x < stop; x += 64, to += 192) {
    Vector wide[3][2], channels[3];
    for (int part = 0; part < 2; ++part) {
      const Vector luma = widened(row.luma + x, part);
      const Vector blue = chroma_at<kAcross, kDown>(row.blue, x, part), red = chroma_at<kAcross, kDown>(row.red, x, part);
      wide[0][part] = _mm512_add_epi16(luma, _mm512_mulhrs_epi16(_mm512_add_epi16(red, red), _mm512_set1_epi16(kTowardsRed)));
      wide[1][part] = _mm512_add_epi16(luma, towards_green(blue, red));
      wide[2][part] = _mm512_add_epi16(luma, _mm512_mulhrs_epi16(_mm512_add_epi16(blue, blue), _mm512_set1_epi16(kTowardsBlue)));
    }
    for (int i = 0; i < 3; ++i) channels[i] = _mm512_packus_epi16(wide[i][0], wide[i][1]);
    if (blue_first) std::swap(channels[0], channels[2]);
    for (int i = 0; i < 3; ++i) channels[i] = _mm512_permutexvar_epi8(load(&kSpread[64 * i]), channels[i]);
    for (int third = 0; third < 3; ++third) {
      const Vector two = _mm512_mask_blend_epi8(kEveryThird[(4 - third) % 3], channels[0], channels[1]);
      _mm512_storeu_si512(to + 64 * third, _mm512_mask_blend_epi8(kEveryThird[2 - third], two, channels[2]));
    }
  }
}

}  // namespace

const Kernels kAvx512{"avx512", transform, {colour<1, 1>, colour<2, 1>, colour<2, 2>}, nullptr};

}  // namespace headrace::jpeg

#endif
