#include "huffman.h"

namespace headrace::jpeg {
namespace {

bool equal(const std::vector<uint8_t>& known, Bytes stored) {
  return std::equal(known.begin(), known.end(), stored.data, stored.end());
}

// Its number is `base` plus its bits. The first few of those tell that: the code and the sign.
struct Coefficient {
  uint8_t bits, telling_bits, step;
  int16_t base;
};

Coefficient coefficient_at(const Codes& codes, uint64_t head) {
  const Code code = codes.find(head);
  const uint8_t size = code.symbol & 15, bits = code.length + size, step = step_of(code.symbol);
  const uint8_t telling_bits = code.length + (size > 0);
  if (!step || telling_bits > Pairs::kBits || bits > Pairs::kMostBits) return {0, Pairs::kBits + 1, Pairs::kTooLong, 0};
  return {bits, telling_bits, step, int16_t(number_in(head << code.length, size) - int(head >> (64 - bits)))};
}

}  // namespace

bool Codes::set(Bytes stored) {
  std::fill(std::begin(short_), std::end(short_), Code{});
  std::fill(std::copy(stored.data + 16, stored.end(), symbols_), std::end(symbols_), kNoSymbol);
  uint32_t code = 0, index = 0;
  for (int length = 1; length <= 16; ++length, code *= 2) {
    const uint32_t count = stored.data[length - 1];
    if (code + count >= 1u << length) return false;  // a code of all ones is reserved
    to_index_[length] = index - code;
    for (uint32_t i = 0; i < count && length <= kShortBits; ++i) {
      const int spare = kShortBits - length;
      std::fill_n(short_ + ((code + i) << spare), 1 << spare, Code{uint8_t(length), symbols_[index + i]});
    }
    code += count, index += count;
    ends_[length] = code << (16 - length);
  }
  return true;
}

bool Tables::set(Bytes dc_codes, Bytes ac_codes) {
  if (!equal(dc_codes_, dc_codes)) {
    dc_codes_.clear();
    const auto too_large = [](uint8_t size) { return size > 15; };
    if (std::any_of(dc_codes.data + 16, dc_codes.end(), too_large) || !dc.set(dc_codes)) return false;
    dc_codes_.assign(dc_codes.data, dc_codes.end());
  }
  if (!equal(ac_codes_, ac_codes)) {
    ac_codes_.clear();
    if (!ac.set(ac_codes)) return false;
    find_pairs();
    ac_codes_.assign(ac_codes.data, ac_codes.end());
  }
  return true;
}

void Tables::find_pairs() {
  constexpr size_t kEntries = Pairs::kCount;
  Coefficient found[kEntries];
  for (size_t index = 0; index < kEntries;) {
    const Coefficient coefficient = coefficient_at(ac, uint64_t(index) << (64 - Pairs::kBits));
    index = std::fill_n(found + index, std::max<size_t>(1, kEntries >> coefficient.telling_bits), coefficient) - found;
  }
  for (size_t index = 0; index < kEntries; ++index) {
    const Coefficient first = found[index], second = found[(index << first.bits) % kEntries];
    const bool joins = first.step < Pairs::kEndOfBlock && first.bits + second.telling_bits <= Pairs::kBits &&
                       first.bits + second.bits <= Pairs::kMostBits;
    const int head = joins ? index >> (Pairs::kBits - first.bits) : 0;
    pairs.first_bits[index] = first.bits;
    pairs.first_step[index] = first.step;
    pairs.first[index] = first.base + head;
    pairs.bits[index] = first.bits + (joins ? second.bits : 0);
    pairs.step[index] = first.step + (joins ? second.step : 0);
    pairs.base[index] = joins ? second.base - (head << second.bits) : first.base;
  }
}

}  // namespace headrace::jpeg
