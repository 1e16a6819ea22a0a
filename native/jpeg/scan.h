// Reads the coefficients of one block after another from a scan (ITU-T T.81, annex F).
#pragma once

#include <immintrin.h>

#include "block.h"
#include "huffman.h"

#define WITH_AVX2 __attribute__((target("avx2,bmi2")))
#define INLINE_AVX2 WITH_AVX2 __attribute__((always_inline)) inline

namespace headrace::jpeg {

// More than six blocks can take, so that the end needs checking only once for each unit of them.
constexpr size_t kScanPadding = 2048;

// Copies a scan without the zero that follows each 0xFF, and pads it. Gives its size, or 0 unless
// the marker that ends it is the end of the image.
WITH_AVX2 inline size_t unstuff(Bytes scan, Buffer& buffer) {
  buffer.reserve(scan.size + kScanPadding);
  uint8_t* to = buffer.data();
  for (const uint8_t* at = scan.data; scan.end() - at >= 2;) {
    if (scan.end() - at > 32) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
      const uint32_t marks = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
      if (!marks) {
        at += 32, to += 32;
        continue;
      }
      at += __builtin_ctz(marks), to += __builtin_ctz(marks);
    }
    if (at[0] == 0xFF && at[1]) {
      std::memset(to, 0, kScanPadding);
      return at[1] == 0xD9 ? to - buffer.data() : 0;
    }
    *to++ = *at;
    at += 1 + (*at == 0xFF);
  }
  return 0;
}

// Reads a scan that has been through `unstuff`.
class ScanReader {
 public:
  explicit ScanReader(const uint8_t* start) : position_(8 * uint64_t(start)) {}

  // The first byte of which no bit has been read.
  const uint8_t* end() const { return reinterpret_cast<const uint8_t*>((position_ + 7) / 8); }

  enum class Found { kDamage, kFlat, kDetail };

  // `level` is the component's last DC coefficient. `block` is clear, and stays so if it is flat.
  INLINE_AVX2 Found read(const Tables& tables, int16_t& level, Block& block) {
    uint64_t bits = peek(position_);
    const Code code = tables.dc.find(bits);
    if (code.symbol > 11) return Found::kDamage;
    level += take_number(code, bits);
    if (const size_t next = bits >> (64 - Pairs::kBits); tables.pairs.first_step[next] == Pairs::kEndOfBlock) {
      position_ += tables.pairs.bits[next];
      return Found::kFlat;
    }
    block.values[0] = level;
    return read_detail(tables, bits, block) ? Found::kDetail : Found::kDamage;
  }

 private:
  static constexpr size_t kLast = 63;
  static constexpr int kPeekedBits = 57;
  static constexpr int kPairsPerPeek = (kPeekedBits - Pairs::kBits) / Pairs::kMostBits;

  uint64_t position_;  // an address in bits

  WITH_AVX2 __attribute__((noinline)) bool read_detail(const Tables& tables, uint64_t bits, Block& block) {
    const Pairs& pairs = tables.pairs;
    size_t index = 0;
    do {
      const size_t last = read_pairs(pairs, bits, index, block);
      const size_t before = index - pairs.step[last], first = before + pairs.first_step[last];
      if (pairs.step[last] != Pairs::kTooLong) {
        if (__builtin_expect(first - kLast < Pairs::kEndOfBlock - kLast, false)) {
          position_ -= pairs.bits[last] - pairs.first_bits[last];  // a second coefficient is the next block's
          return first == kLast;
        }
        break;
      }
      const Code code = tables.ac.find(bits = peek(position_));
      if (!step_of(code.symbol)) return false;
      index = before + step_of(code.symbol);
      block.values[kPlaces[index]] = take_number(code, bits);
    } while (index < kLast);
    return index == kLast || index >= Pairs::kEndOfBlock;
  }

  INLINE_AVX2 static uint64_t peek(uint64_t position) {
    return __builtin_bswap64(load<uint64_t>(reinterpret_cast<const uint8_t*>(position / 8))) << position % 8;
  }

  INLINE_AVX2 int take_number(Code code, uint64_t& bits) {
    const int size = code.symbol & 15, number = number_in(bits << code.length, size);
    position_ += code.length + size;
    bits <<= code.length + size;
    return number;
  }

  // Up to the pair that reaches the end of the block, or is too long. `bits` need tell only the first.
  //
  // Each look-up waits for the one before, so it is begun early. That is also before the stores:
  // a processor that is guarded against speculation holds loads back until their addresses are known.
  INLINE_AVX2 size_t read_pairs(const Pairs& pairs, uint64_t bits, size_t& index, Block& block) {
    const uint8_t* place = kPlaces.data() + index;
    uint64_t position = position_;
    size_t next = bits >> (64 - Pairs::kBits);
    size_t length = pairs.bits[next], step = pairs.step[next], first_step = pairs.first_step[next];
    bits = peek(position);
    while (true) {
#pragma GCC unroll 3
      for (int i = 1; i <= kPairsPerPeek; ++i) {
        const size_t now = next, first_place = place[first_step], second_place = *(place += step);
        const int16_t first = pairs.first[now], second = pairs.base[now] + (bits >> (-length & 63));
        position += length;
        bits <<= length;
        next = bits >> (64 - Pairs::kBits);
        length = pairs.bits[next], step = pairs.step[next], first_step = pairs.first_step[next];
        if (i == kPairsPerPeek) bits = peek(position);
        asm volatile("" : : "r"(length), "r"(step), "r"(first_step), "r"(second_place), "r"(bits) : "memory");
        block.values[first_place] = first;
        block.values[second_place] = second;
        if (place >= kPlaces.data() + kLast) {
          position_ = position, index = place - kPlaces.data();
          return now;
        }
      }
    }
  }
};

}  // namespace headrace::jpeg
