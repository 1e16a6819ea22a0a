// Cuts a TFRecord file into frames: records, and the damaged stretches that stand in for records.
//
// Where a frame ends depends only on the bytes from its start on. So a pass that checks payloads, a
// pass that skips them and a read from the middle all find the same frames.
#pragma once

#include <optional>

#include "source.h"

namespace headrace {

constexpr size_t kHeaderBytes = 12;
constexpr size_t kFramingBytes = 16;
constexpr uint64_t kMaxRecordBytes = INT32_MAX;  // protobuf's own limit

enum class Status {
  kGood,
  kEnd,
  kBadHeader,   // the header is damaged, but there is a whole payload behind it
  kNoHeader,    // nothing here looks like a record
  kCutHeader,   // fewer bytes are left than a header has
  kCutPayload,  // fewer bytes are left than the header promises
  kBadPayload,
  kTooLong,
};

struct Frame {
  Status status;
  uint64_t offset;
  uint64_t length = 0;  // of the payload, as far as the header tells
  Bytes payload = {};   // of a good frame from `next`, valid until the next call
};

class Framer {
 public:
  // `start` is the start of a frame. `size` is that of the whole source, or `kUnknownSize`.
  Framer(Source& source, uint64_t size, uint64_t start, uint64_t max_length)
      : window_(source, size), position_(start), max_length_(max_length) {}

  // The next frame, checked in full. Reading ahead stops at the offset `horizon`.
  Frame next(uint64_t horizon);

  // After a good frame: up to `most` good ones of its length that follow it and are already read.
  // They stay ahead until they are passed.
  Payloads alike(size_t most) const;
  void pass(Payloads payloads) { position_ += payloads.count * payloads.stride; }

  // The next frame, with its payload unread. The size of the source has to be known.
  Frame skip(uint64_t horizon);

  // Where the next frame starts. After damage, this has to search for it.
  uint64_t position() {
    if (lost_) find_header();
    return position_;
  }

 private:
  Frame step_over_damage(Bytes header);
  void find_header();

  Window window_;
  uint64_t position_;
  uint64_t max_length_;
  bool lost_ = false;
  uint8_t last_header_[kHeaderBytes] = {0, 0, 0, 0, 0, 0, 0, 0, 0x29, 0x03, 0x98, 0x07};  // valid
};

// The payload, if `bytes` are exactly one record and both of its checksums hold.
std::optional<Bytes> unframe(Bytes bytes);

// Whether `bytes` start with a length and its checksum.
bool has_header(Bytes bytes);

}  // namespace headrace
