// The Huffman codes of a scan (ITU-T T.81, annexes C and F), as tables to look its next bits up in.
#pragma once

#include <vector>

#include "../common/bytes.h"

namespace headrace::jpeg {

// A symbol's low four bits are the size of the number that follows its code, and the high four the
// count of zeros before that number.
struct Code {
  uint8_t length, symbol;
};

class Codes {
 public:
  static constexpr uint8_t kNoSymbol = 0xFF;

  // False if `stored`, as the header has it, is no sound set of codes.
  bool set(Bytes stored);

  // The code that `bits` start with, from the top.
  Code find(uint64_t bits) const {
    const Code code = short_[bits >> (64 - kShortBits)];
    if (code.length) return code;
    const uint32_t head = bits >> 48;
    int length = kShortBits + 1;
    for (int shorter = kShortBits + 1; shorter < 16; ++shorter) length += head >= ends_[shorter];
    const uint8_t index = (head >> (16 - length)) + to_index_[length];
    return {uint8_t(length), head < ends_[16] ? symbols_[index] : kNoSymbol};
  }

 private:
  static constexpr int kShortBits = 9;

  Code short_[1 << kShortBits];
  uint32_t ends_[17];  // by length: the code after its last, widened to 16 bits
  uint8_t to_index_[17];
  uint8_t symbols_[256];
};

// The number in the top `size` bits. Those that start with a zero are the negative ones.
inline int number_in(uint64_t bits, int size) {
  const uint64_t negative = ~uint64_t(int64_t(bits) >> 63);
  const int magnitude = (bits ^ negative) >> 1 >> (63 - size);
  return (magnitude ^ int(negative)) - int(negative);
}

// Up to two coefficients, for each value of the scan's next bits. A single one has the same step
// twice. The number of the second may reach beyond those bits, so it is `base` plus all the pair's.
struct Pairs {
  static constexpr int kBits = 11, kCount = 1 << kBits, kMostBits = 15;
  static constexpr int kEndOfBlock = 128, kTooLong = 255;  // as steps

  uint8_t bits[kCount], first_bits[kCount];
  uint8_t step[kCount], first_step[kCount];  // from the place of the coefficient before the pair
  int16_t first[kCount], base[kCount];
};

// How far a coefficient with this symbol lies from the one before; 0 for a symbol that means nothing.
inline int step_of(uint8_t symbol) {
  if (!symbol) return Pairs::kEndOfBlock;
  return symbol == 0xF0 || unsigned((symbol & 15) - 1) < 10 ? (symbol >> 4) + 1 : 0;
}

// The tables of one component. They take longer to make than a small image takes to decode, but
// most encoders always use the same.
class Tables {
 public:
  Codes dc, ac;
  Pairs pairs;

  bool set(Bytes dc_codes, Bytes ac_codes);

 private:
  void find_pairs();

  std::vector<uint8_t> dc_codes_, ac_codes_;
};

}  // namespace headrace::jpeg
