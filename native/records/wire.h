// The protobuf wire format.
#pragma once

#include "../common/bytes.h"

namespace headrace::wire {

enum Type { kVarint, kFixed64, kDelimited, kStartGroup, kEndGroup, kFixed32 };

constexpr int kMaxVarintBytes = 10;
constexpr int kMaxDepth = 100;  // of messages and groups together, as in protobuf

constexpr uint32_t tag(uint32_t number, Type type) { return number << 3 | type; }

inline bool read_varint(const uint8_t*& at, const uint8_t* end, int max_bytes, uint64_t& value) {
  if (at != end && *at < 0x80) {
    value = *at++;
    return true;
  }
  value = 0;
  for (int i = 0; i < max_bytes && at != end; ++i) {
    value |= uint64_t(*at & 0x7F) << 7 * i;
    if (*at++ < 0x80) return true;
  }
  return false;
}

// Counts the varints that `packed` consists of; false if one is too long or unfinished.
inline bool count_varints(Bytes packed, uint32_t& count) {
  int unfinished = 0;
  const uint8_t* at = packed.data;
  for (; packed.end() - at >= 8; at += 8) {
    const uint64_t last_bytes = ~load<uint64_t>(at) & 0x8080808080808080;
    unfinished += last_bytes ? __builtin_ctzll(last_bytes) / 8 : 8;
    if (unfinished >= kMaxVarintBytes) return false;
    if (last_bytes) unfinished = __builtin_clzll(last_bytes) / 8;
    count += (last_bytes >> 7) * 0x0101010101010101 >> 56;
  }
  for (; at != packed.end(); ++at) {
    unfinished = *at < 0x80 ? 0 : unfinished + 1;
    if (unfinished >= kMaxVarintBytes) return false;
    count += *at < 0x80;
  }
  return unfinished == 0;
}

// Steps through the fields of one message, which lies inside `depth` others.
class Fields {
 public:
  Fields(Bytes message, int depth) : at_(message.data), end_(message.end()), depth_(depth) {}

  uint32_t tag = 0;
  Bytes body;  // without the tag, and without the length if there is one

  bool done() const { return at_ == end_; }

  // False if the field is malformed.
  [[gnu::always_inline]] bool next() {
    // Nearly every field of an Example has a tag of one byte and a length of one or two.
    if (end_ - at_ >= 3 && (at_[0] & 0x87) == kDelimited && at_[0] >= 8) {
      tag = at_[0];
      if (at_[1] < 0x80) return take(2, at_[1]);
      if (at_[2] < 0x80) return take(3, (at_[1] & 0x7F) | at_[2] << 7);
    }
    Fields copy = *this;  // so that this object's address is never taken, and it stays in registers
    const bool well_formed = copy.read_any();
    *this = copy;
    return well_formed;
  }

 private:
  [[gnu::noinline]] bool read_any() { return read_tag() && read_body(depth_); }

  bool read_tag() {
    uint64_t value;
    if (!read_varint(at_, end_, 5, value) || value > UINT32_MAX) return false;
    tag = uint32_t(value);
    return tag >= 8;
  }

  [[gnu::always_inline]] bool take(size_t skipped, uint64_t count) {
    at_ += skipped;
    if (count > uint64_t(end_ - at_)) return false;
    body = {at_, count};
    at_ += count;
    return true;
  }

  bool read_delimited() {
    uint64_t length;
    return read_varint(at_, end_, 5, length) && take(0, length);
  }

  bool read_body(int depth) {
    switch (tag & 7) {
      case kVarint: {
        const uint8_t* after = at_;
        uint64_t value;
        return read_varint(after, end_, kMaxVarintBytes, value) && take(0, after - at_);
      }
      case kFixed64:
        return take(0, 8);
      case kDelimited:
        return read_delimited();
      case kStartGroup:
        return skip_group(depth + 1);
      case kFixed32:
        return take(0, 4);
      default:
        return false;
    }
  }

  bool skip_group(int depth) {
    const uint32_t start = tag;
    while (depth <= kMaxDepth && read_tag()) {
      if (tag == start + 1) {
        tag = start;
        return true;
      }
      if (!read_body(depth)) break;
    }
    return false;
  }

  const uint8_t* at_;
  const uint8_t* end_;
  int depth_;
};

}  // namespace headrace::wire
