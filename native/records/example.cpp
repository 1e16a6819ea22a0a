#include "example.h"

#include "wire.h"

namespace headrace {
namespace {

constexpr uint32_t kFirstField = wire::tag(1, wire::kDelimited);
constexpr uint32_t kSecondField = wire::tag(2, wire::kDelimited);
constexpr uint32_t kThirdField = wire::tag(3, wire::kDelimited);

// A block's column is larger than the cache, and short copies into it would wait for each line.
inline void prepare_to_write(const uint8_t* place, size_t count) {
  constexpr size_t kAhead = 4096;
  for (size_t at = 0; at < std::min(count, kAhead); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(place) + kAhead + at), 1, 2);
  }
}

}  // namespace

// In many files all records have one layout, and comparing it is much quicker than parsing it.
bool Example::parse(Bytes payload) {
  base_ = payload.data;
  const bool same_size = std::exchange(size_, payload.size) == payload.size;
  same_layout_ = same_size && has_known_layout(payload);
  if (same_layout_) {
    for (Entry& entry : entries_) {
      entry.key = Bytes{base_ + entry.key_offset, entry.key.size()}.chars();
    }
    return true;
  }
  skeleton_.clear();
  if (!parse_example(payload)) return false;
  if (same_size && payload.size >= sizeof(uint64_t)) learn_layout(payload);
  return true;
}

size_t Example::count_with_same_layout(Payloads payloads) const {
  size_t count = 0;
  while (payloads.size == size_ && count < payloads.count && has_known_layout(payloads[count])) ++count;
  return count;
}

inline bool Example::has_known_layout(Bytes payload) const {
  for (const Word& word : skeleton_) {
    if ((load<uint64_t>(payload.data + word.offset) & word.mask) != word.bits) return false;
  }
  for (size_t index = 0; has_varints_ && index < runs_.size(); ++index) {
    const Run& run = runs_[index];
    const Bytes values{payload.data + run.offset, run.size};
    uint32_t count = 0;
    if (run.varints && !(wire::count_varints(values, count) && count == run.varints)) return false;
  }
  return !skeleton_.empty();
}

void Example::learn_layout(Bytes payload) {
  size_t at = 0;
  has_varints_ = false;
  for (const Run& run : runs_) {
    learn_stretch(payload, at, run.offset);
    at = run.offset + run.size;
    has_varints_ |= run.varints > 0;
  }
  learn_stretch(payload, at, payload.size);
}

// A word near the payload's end starts early, so that it lies within.
void Example::learn_stretch(Bytes payload, size_t start, size_t stop) {
  for (size_t at = start; at < stop; at += 8) {
    const size_t offset = std::min(at, payload.size - 8), count = std::min<size_t>(8, stop - at);
    const uint64_t mask = ~uint64_t{0} >> 8 * (8 - count) << 8 * (at - offset);
    skeleton_.push_back({offset, mask, load<uint64_t>(payload.data + offset) & mask});
  }
}

[[gnu::flatten]] bool Example::parse_example(Bytes payload) {
  entries_.clear();
  features_.clear();
  runs_.clear();
  if (payload.size > INT32_MAX) return false;
  for (wire::Fields field(payload, 0); !field.done();) {
    if (!field.next()) return false;
    if (field.tag != kFirstField && field.tag != kSecondField) continue;
    if (!parse_map(field.body, field.tag == kSecondField)) return false;
  }
  return true;
}

inline bool Example::parse_map(Bytes message, bool of_lists) {
  for (wire::Fields field(message, 1); !field.done();) {
    if (!field.next()) return false;
    if (field.tag == kFirstField && !parse_entry(field.body, of_lists)) return false;
  }
  return true;
}

inline bool Example::parse_entry(Bytes message, bool is_list) {
  const uint32_t first_feature = features_.size();
  if (!is_list) start_feature();
  Bytes key{base_, 0};
  bool has_unknown_field = false;
  for (wire::Fields field(message, 2); !field.done();) {
    if (!field.next()) return false;
    if (field.tag == kFirstField) {
      key = field.body;
      if (!is_utf8(key)) return false;
    } else if (field.tag == kSecondField) {
      if (!(is_list ? parse_feature_list(field.body) : parse_feature(field.body, 3))) return false;
    } else {
      has_unknown_field = true;
    }
  }
  if (has_unknown_field) return true;  // protobuf leaves such an entry out of the map
  Entry& entry = entries_.emplace_back();
  entry.key = key.chars();
  entry.key_offset = key.data - base_;
  entry.is_list = is_list;
  entry.first_feature = first_feature;
  entry.end_feature = features_.size();
  return true;
}

inline bool Example::parse_feature_list(Bytes message) {
  for (wire::Fields field(message, 3); !field.done();) {
    if (!field.next()) return false;
    if (field.tag != kFirstField) continue;
    start_feature();
    if (!parse_feature(field.body, 4)) return false;
  }
  return true;
}

inline void Example::start_feature() {
  Feature& feature = features_.emplace_back();
  feature.first_run = feature.end_run = runs_.size();
}

// Merges `message` into the latest feature: values of its kind are added, another kind replaces it.
inline bool Example::parse_feature(Bytes message, int depth) {
  Feature& feature = features_.back();
  for (wire::Fields field(message, depth); !field.done();) {
    if (!field.next()) return false;
    if (field.tag != kFirstField && field.tag != kSecondField && field.tag != kThirdField) continue;
    const Kind kind = Kind(field.tag >> 3);
    if (kind != feature.kind) {
      feature.kind = kind;
      feature.count = 0;
      feature.first_run = runs_.size();
    }
    if (!parse_values(field.body, depth + 1, feature)) return false;
    feature.end_run = runs_.size();
  }
  return true;
}

inline bool Example::parse_values(Bytes message, int depth, Feature& feature) {
  for (wire::Fields field(message, depth); !field.done();) {
    if (!field.next()) return false;
    uint32_t varints = 0;
    if (feature.kind == Kind::kBytes) {
      if (field.tag != kFirstField) continue;
      feature.count += 1;
    } else if (feature.kind == Kind::kFloat) {
      if (field.tag != kFirstField && field.tag != wire::tag(1, wire::kFixed32)) continue;
      if (field.body.size % sizeof(float)) return false;
      feature.count += field.body.size / sizeof(float);
    } else {
      if (field.tag != kFirstField && field.tag != wire::tag(1, wire::kVarint)) continue;
      if (!wire::count_varints(field.body, varints)) return false;
      feature.count += varints;
    }
    Run& run = runs_.emplace_back();
    run.offset = field.body.data - base_;
    run.size = field.body.size;
    run.varints = varints;
  }
  return true;
}

void Example::copy_numbers(const Feature& feature, Payloads payloads, uint8_t* into) const {
  const Run *first = runs_.data() + feature.first_run, *last = runs_.data() + feature.end_run;
  const bool is_float = feature.kind == Kind::kFloat;
  for (size_t row = 0; row < payloads.count; ++row) {
    for (const Run* run = first; run != last; ++run) {
      const Bytes bytes{payloads[row].data + run->offset, run->size};
      if (is_float) {
        prepare_to_write(into, bytes.size);
        std::memcpy(into, bytes.data, bytes.size);
        into += bytes.size;
        continue;
      }
      for (const uint8_t* at = bytes.data; at != bytes.end(); into += sizeof(uint64_t)) {
        uint64_t value;
        wire::read_varint(at, bytes.end(), wire::kMaxVarintBytes, value);
        std::memcpy(into, &value, sizeof value);
      }
    }
  }
}

bool is_utf8(Bytes bytes) {
  constexpr uint32_t kLeast[] = {0, 0x80, 0x800, 0x10000};  // anything less has a shorter form
  for (const uint8_t* at = bytes.data; at != bytes.end();) {
    if (bytes.end() - at >= 8 && !(load<uint64_t>(at) & 0x8080808080808080)) {
      at += 8;
      continue;
    }
    const uint8_t lead = *at++;
    if (lead < 0x80) continue;
    const int following = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
    if (lead < 0xC0 || lead > 0xF4 || bytes.end() - at < following) return false;
    uint32_t point = lead & 0x3F >> following;
    for (int i = 0; i < following; ++i, ++at) {
      if ((*at & 0xC0) != 0x80) return false;
      point = point << 6 | (*at & 0x3F);
    }
    const bool is_surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < kLeast[following] || point > 0x10FFFF || is_surrogate) return false;
  }
  return true;
}

}  // namespace headrace
