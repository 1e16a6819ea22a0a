// Notes where the values of an Example lie, so that any few of them can be read by themselves.
//
// A table is a list of 32-bit words. It starts with an entry of four for each key: the kind, the
// number of values, the word at which its pieces start, and the number of those. A piece is an
// offset in the payload and a size. One of bytes is a single value. One of numbers has a third
// word: how many values it and those before it hold.
//
// Tables are kept on disk, so a change here needs a new `VERSION` in formats/tfds/index.py.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "example.h"
#include "source.h"

namespace headrace {

constexpr uint32_t kAbsent = 4;  // in place of a `Kind`

class Locator {
 public:
  // Integers differ in size, so a list of them is cut into pieces of that key's stride.
  Locator(std::vector<std::string> keys, std::vector<uint32_t> strides);
  Locator(const Locator&) = delete;

  // Nothing if the payload is malformed. Any number of threads may call this.
  std::optional<std::vector<uint32_t>> table_of(Bytes payload) const;

 private:
  std::vector<std::string> keys_;
  std::vector<uint32_t> strides_;
  std::unordered_map<std::string_view, size_t> numbers_;
};

enum class Outcome { kRead, kChanged, kOutOfRange };

// How numbers are written out: as floats, or as integers of `size` bytes within bounds.
struct NumberType {
  bool is_float;
  size_t size;
  int64_t least, most;
};

// One key's values, in the payload that starts at `base`. A table is not trusted to be sound, nor
// are indices: both throw `std::out_of_range`.
class Values {
 public:
  Values(Source& source, uint64_t base, const uint32_t* table, size_t words, size_t key);

  size_t string_size(int64_t index) const { return string(index)[1]; }

  // Reads value `indices[i]` to `into[i]`.
  Outcome read_strings(const int64_t* indices, size_t count, uint8_t* const* into) const;

  // Reads rows of `width` numbers, end to end. Of a number out of range, `culprit` gets the row.
  Outcome read_rows(const int64_t* rows, size_t count, size_t width, NumberType type, uint8_t* into,
                    int64_t& culprit) const;

 private:
  const uint32_t* string(int64_t index) const;
  Outcome read_numbers(size_t first, size_t count, NumberType type, uint8_t* into) const;

  Source& source_;
  uint64_t base_;
  Kind kind_;
  size_t count_;
  const uint32_t* pieces_;
  size_t piece_count_;
};

// False if the source ends too soon.
bool read_exactly(Source& source, uint64_t offset, uint8_t* into, size_t count);

}  // namespace headrace
