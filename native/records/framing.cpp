#include "framing.h"

#include "../common/crc32c.h"

namespace headrace {
namespace {

// How far a damaged header's length is followed. It may be nonsense, and is held in memory.
constexpr uint64_t kMaxGuessedLength = 16 << 20;

bool has_payload(Bytes record, uint64_t length) {
  if (record.size < kFramingBytes || record.size - kFramingBytes < length) return false;
  const Bytes payload{record.data + kHeaderBytes, length};
  return masked_crc32c(payload) == load<uint32_t>(payload.end());
}

}  // namespace

bool has_header(Bytes bytes) {
  return bytes.size >= kHeaderBytes &&
         masked_crc32c({bytes.data, 8}) == load<uint32_t>(bytes.data + 8);
}

std::optional<Bytes> unframe(Bytes bytes) {
  if (!has_header(bytes)) return {};
  const uint64_t length = load<uint64_t>(bytes.data);
  if (length != bytes.size - kFramingBytes || !has_payload(bytes, length)) return {};
  return Bytes{bytes.data + kHeaderBytes, length};
}

Frame Framer::skip(uint64_t horizon) {
  const uint64_t offset = position();
  const Bytes header = window_.view(offset, kHeaderBytes, horizon);
  // Records often have one size. A header that repeats needs no check, and the processor can go on
  // to the next without waiting for this one to load.
  if (header.size < kHeaderBytes || std::memcmp(header.data, last_header_, kHeaderBytes)) {
    if (!has_header(header)) return step_over_damage(header);
    std::memcpy(last_header_, header.data, kHeaderBytes);
  }
  const uint64_t length = load<uint64_t>(last_header_);
  if (length > max_length_) {
    position_ += kHeaderBytes;
    lost_ = true;
    return {Status::kTooLong, offset, length};
  }
  if (length + kFramingBytes > window_.size() - offset) {
    position_ = window_.size();
    return {Status::kCutPayload, offset, length};
  }
  position_ += length + kFramingBytes;
  return {Status::kGood, offset, length};
}

Frame Framer::next(uint64_t horizon) {
  Frame frame = skip(horizon);
  if (frame.status != Status::kGood) return frame;
  const Bytes record = window_.view(frame.offset, frame.length + kFramingBytes, horizon);
  if (record.size < frame.length + kFramingBytes) {
    position_ = frame.offset + record.size;
    frame.status = Status::kCutPayload;
  } else if (has_payload(record, frame.length)) {
    frame.payload = {record.data + kHeaderBytes, frame.length};
  } else {
    frame.status = Status::kBadPayload;
  }
  return frame;
}

Payloads Framer::alike(size_t most) const {
  const Bytes held = window_.held(position_);
  const size_t length = load<uint64_t>(last_header_), stride = length + kFramingBytes;
  size_t count = 0;
  for (size_t at = 0; count < most && at + stride <= held.size; at += stride, ++count) {
    if (std::memcmp(held.data + at, last_header_, kHeaderBytes)) break;
  }
  if (!count) return {};
  const Payloads framed{held.data + kHeaderBytes, length, stride, count};
  return framed.head(count_sound(framed));
}

Frame Framer::step_over_damage(Bytes header) {
  const uint64_t offset = position_;
  if (header.size < kHeaderBytes) {
    position_ += header.size;
    return {header.size ? Status::kCutHeader : Status::kEnd, offset};
  }
  // Either the length or its checksum has usually survived, and each gives the payload's end. That
  // keeps damaged neighbours apart, and records inside a payload from being taken for real ones.
  const uint64_t guesses[] = {length_with_checksum(load<uint32_t>(header.data + 8)),
                              load<uint32_t>(header.data)};
  for (const uint64_t length : guesses) {
    if (length > kMaxGuessedLength || length + kFramingBytes > window_.size() - offset) continue;
    if (has_payload(window_.view(offset, length + kFramingBytes, 0), length)) {
      position_ += length + kFramingBytes;
      return {Status::kBadHeader, offset, length};
    }
  }
  position_ += 1;
  lost_ = true;
  return {Status::kNoHeader, offset};
}

void Framer::find_header() {
  lost_ = false;
  while (true) {
    const Bytes bytes = window_.view(position_, kHeaderBytes, kUnknownSize);
    if (bytes.size < kHeaderBytes) {
      position_ += bytes.size;
      return;
    }
    for (const uint8_t* at = bytes.data; at + kHeaderBytes <= bytes.end(); ++at, ++position_) {
      if (load<uint64_t>(at) <= max_length_ && has_header({at, kHeaderBytes})) return;
    }
  }
}

}  // namespace headrace
