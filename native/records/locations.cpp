#include "locations.h"

#include <numeric>
#include <stdexcept>

#include "wire.h"

namespace headrace {
namespace {

constexpr size_t kEntryWords = 4;

// Values this close share a read, as a system call costs more than copying what lies between.
constexpr size_t kGapBytes = 4096;
constexpr size_t kSharedReadBytes = 128 * 1024;

void require(bool holds) {
  if (!holds) throw std::out_of_range("values were asked for that their table does not have");
}

void add_integers(Bytes run, uint32_t offset, uint32_t stride, uint32_t& done,
                  std::vector<uint32_t>& table) {
  for (uint32_t start = 0, at = 0; at < run.size; start = at) {
    uint32_t count = 0;
    while (at < run.size && count < stride) count += run.data[at++] < 0x80;
    table.insert(table.end(), {offset + start, at - start, done += count});
  }
}

std::vector<size_t> rising_order(const int64_t* values, size_t count) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (!std::is_sorted(values, values + count)) {
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return values[a] < values[b]; });
  }
  return order;
}

template <typename T>
Outcome decode_as(Bytes packed, size_t skipped, size_t count, NumberType type, uint8_t* into) {
  const uint8_t* at = packed.data;
  while (skipped && at != packed.end()) skipped -= *at++ < 0x80;
  for (; count; --count, into += sizeof(T)) {
    uint64_t value;
    if (!wire::read_varint(at, packed.end(), wire::kMaxVarintBytes, value)) return Outcome::kChanged;
    if (int64_t(value) < type.least || int64_t(value) > type.most) return Outcome::kOutOfRange;
    const T narrow = T(value);
    std::memcpy(into, &narrow, sizeof narrow);
  }
  return Outcome::kRead;
}

Outcome decode(Bytes packed, size_t skipped, size_t count, NumberType type, uint8_t* into) {
  if (type.size == 1) return decode_as<uint8_t>(packed, skipped, count, type, into);
  if (type.size == 2) return decode_as<uint16_t>(packed, skipped, count, type, into);
  if (type.size == 4) return decode_as<uint32_t>(packed, skipped, count, type, into);
  return decode_as<uint64_t>(packed, skipped, count, type, into);
}

}  // namespace

bool read_exactly(Source& source, uint64_t offset, uint8_t* into, size_t count) {
  while (count) {
    const size_t got = source.read(offset, into, count);
    if (!got) return false;
    offset += got, into += got, count -= got;
  }
  return true;
}

Locator::Locator(std::vector<std::string> keys, std::vector<uint32_t> strides)
    : keys_(std::move(keys)), strides_(std::move(strides)) {
  for (size_t i = 0; i < keys_.size(); ++i) numbers_[keys_[i]] = i;
  if (strides_.size() != numbers_.size() || strides_.size() != keys_.size() ||
      std::count(strides_.begin(), strides_.end(), 0)) {
    throw std::invalid_argument("a locator needs distinct keys, each with a stride of 1 or more");
  }
}

std::optional<std::vector<uint32_t>> Locator::table_of(Bytes payload) const {
  Example example;
  if (!example.parse(payload)) return {};
  std::vector<const Feature*> features(keys_.size());
  for (const Entry& entry : example.entries()) {
    const auto found = numbers_.find(entry.key);
    if (found != numbers_.end() && !entry.is_list) features[found->second] = &example.feature(entry);
  }
  std::vector<uint32_t> table(kEntryWords * keys_.size());
  for (size_t key = 0; key < keys_.size(); ++key) {
    const Feature feature = features[key] ? *features[key] : Feature{Kind(kAbsent), 0, 0, 0};
    const uint32_t first = table.size();
    uint32_t done = 0;
    for (uint32_t index = feature.first_run; index != feature.end_run; ++index) {
      const Bytes run = example.run(index);
      const uint32_t offset = run.data - payload.data, size = run.size;
      if (feature.kind == Kind::kBytes) {
        table.insert(table.end(), {offset, size});
      } else if (feature.kind == Kind::kInt) {
        add_integers(run, offset, strides_[key], done, table);
      } else if (size) {
        table.insert(table.end(), {offset, size, done += size / sizeof(float)});
      }
    }
    const uint32_t pieces = (table.size() - first) / (feature.kind == Kind::kBytes ? 2 : 3);
    const uint32_t entry[] = {uint32_t(feature.kind), feature.count, first, pieces};
    std::copy_n(entry, kEntryWords, &table[kEntryWords * key]);
  }
  return table;
}

Values::Values(Source& source, uint64_t base, const uint32_t* table, size_t words, size_t key)
    : source_(source), base_(base) {
  require(key < words / kEntryWords);
  const uint32_t* entry = table + kEntryWords * key;
  kind_ = Kind(entry[0]);
  count_ = entry[1];
  piece_count_ = entry[3];
  require(entry[2] + piece_count_ * (kind_ == Kind::kBytes ? 2 : 3) <= words);
  pieces_ = table + entry[2];
}

const uint32_t* Values::string(int64_t index) const {
  require(kind_ == Kind::kBytes && uint64_t(index) < piece_count_);
  return pieces_ + 2 * index;
}

Outcome Values::read_strings(const int64_t* indices, size_t count, uint8_t* const* into) const {
  const std::vector<size_t> order = rising_order(indices, count);
  const auto piece = [&](size_t i) { return string(indices[order[i]]); };
  Buffer shared;
  for (size_t first = 0, end; first < count; first = end) {
    const uint64_t start = piece(first)[0];
    uint64_t stop = start + piece(first)[1];
    for (end = first + 1; end < count; ++end) {
      const uint64_t offset = piece(end)[0], reach = std::max(stop, offset + piece(end)[1]);
      if (offset < start || offset > stop + kGapBytes || reach - start > kSharedReadBytes) break;
      stop = reach;
    }
    const bool alone = end == first + 1;
    if (!alone) shared.resize(stop - start);
    uint8_t* place = alone ? into[order[first]] : shared.data();
    if (!read_exactly(source_, base_ + start, place, stop - start)) return Outcome::kChanged;
    for (size_t i = first; i < end && !alone; ++i) {
      std::copy_n(place + (piece(i)[0] - start), piece(i)[1], into[order[i]]);
    }
  }
  return Outcome::kRead;
}

Outcome Values::read_rows(const int64_t* rows, size_t count, size_t width, NumberType type,
                          uint8_t* into, int64_t& culprit) const {
  if (!count || !width) return Outcome::kRead;
  require(kind_ == (type.is_float ? Kind::kFloat : Kind::kInt));
  for (size_t i = 0; i < count; ++i) require(uint64_t(rows[i]) < count_ / width);
  const std::vector<size_t> order = rising_order(rows, count);
  const auto row = [&](size_t i) { return size_t(rows[order[i]]); };
  const size_t row_bytes = width * type.size;
  Buffer shared;
  for (size_t first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count; ++end) {
      if ((row(end) - row(end - 1)) * row_bytes > kGapBytes + row_bytes) break;
      if ((row(end) - row(first) + 1) * row_bytes > kSharedReadBytes) break;
    }
    if (end > first + 1) {
      const size_t span = row(end - 1) - row(first) + 1;
      shared.resize(span * row_bytes);
      if (read_numbers(row(first) * width, span * width, type, shared.data()) == Outcome::kRead) {
        for (size_t i = first; i < end; ++i) {
          const uint8_t* from = shared.data() + (row(i) - row(first)) * row_bytes;
          std::memcpy(into + order[i] * row_bytes, from, row_bytes);
        }
        continue;
      }
    }
    // After a fault too, since that may lie in a row between those that were asked for.
    for (size_t i = first; i < end; ++i) {
      culprit = row(i);
      const Outcome outcome = read_numbers(row(i) * width, width, type, into + order[i] * row_bytes);
      if (outcome != Outcome::kRead) return outcome;
    }
  }
  return Outcome::kRead;
}

Outcome Values::read_numbers(size_t first, size_t count, NumberType type, uint8_t* into) const {
  size_t number = 0;
  for (size_t high = piece_count_; number < high;) {
    const size_t middle = (number + high) / 2;
    pieces_[3 * middle + 2] <= first ? number = middle + 1 : high = middle;
  }
  Buffer packed;
  for (; count; ++number) {
    require(number < piece_count_);
    const uint32_t* piece = pieces_ + 3 * number;
    const size_t before = number ? piece[-1] : 0;
    require(before <= first && first < piece[2]);
    const size_t skipped = first - before, taken = std::min<size_t>(count, piece[2] - first);
    const uint64_t start = base_ + piece[0];
    if (type.is_float) {
      if (!read_exactly(source_, start + skipped * sizeof(float), into, taken * sizeof(float))) {
        return Outcome::kChanged;
      }
    } else {
      packed.resize(piece[1]);
      if (!read_exactly(source_, start, packed.data(), packed.size())) return Outcome::kChanged;
      const Outcome outcome = decode({packed.data(), packed.size()}, skipped, taken, type, into);
      if (outcome != Outcome::kRead) return outcome;
    }
    first += taken, count -= taken, into += taken * type.size;
  }
  return Outcome::kRead;
}

}  // namespace headrace
