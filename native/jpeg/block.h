// A block of coefficients, and the weights of its inverse discrete cosine transform.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace headrace::jpeg {

// Frequencies are held in the pairs that the transform multiplies: (0, 4), (2, 6), (1, 3), (5, 7).
// Sixteen values are one such pair of rows for each column, and the columns are in the same order.
struct alignas(64) Block {
  static constexpr int kNowhere = 64;
  int16_t values[64 + 1];
};

// Where in a block each coefficient of the zigzag goes. Any index past its end leads nowhere.
inline constexpr std::array<uint8_t, 64 + 256> kPlaces = [] {
  constexpr int kSlots[] = {0, 4, 2, 5, 1, 6, 3, 7};
  std::array<uint8_t, 64 + 256> places{};
  size_t index = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) places[index++] = kSlots[row] / 2 * 16 + kSlots[column] * 2 + kSlots[row] % 2;
    }
  }
  while (index < places.size()) places[index++] = Block::kNowhere;
  return places;
}();

constexpr int32_t two_weights(int first, int second) { return (first & 0xFFFF) + second * 0x10000; }

// By sample and pair: cosines times 2^13 and the root of two, as libjpeg's accurate transform has
// them in effect. Sample 7 - i is like sample i, with the last two pairs subtracted.
constexpr int32_t kWeights[4][4] = {
    {two_weights(8192, 8192), two_weights(10703, 4433), two_weights(11363, 9633), two_weights(6437, 2260)},
    {two_weights(8192, -8192), two_weights(4433, -10704), two_weights(9633, -2259), two_weights(-11362, -6436)},
    {two_weights(8192, -8192), two_weights(-4433, 10704), two_weights(6437, -11362), two_weights(2261, 9633)},
    {two_weights(8192, 8192), two_weights(-10703, -4433), two_weights(2260, -6436), two_weights(9633, -11363)},
};

// Columns are transformed first, and keep two more bits than the samples have.
constexpr int kColumnShift = 11, kRowShift = 18;
constexpr int32_t kColumnRounding = 1 << (kColumnShift - 1);
constexpr int32_t kRowRounding = (1 << (kRowShift - 1)) + (128 << kRowShift);

// Up to this sum of magnitudes in a column, nothing overflows, here or in libjpeg. A block that was
// made from samples of 8 bits stays below it, unless its quantizers are very coarse.
constexpr int32_t kMostMagnitude = 2900;

}  // namespace headrace::jpeg
