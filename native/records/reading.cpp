#include "reading.h"

#include <stdexcept>

namespace headrace {
namespace {

// From this size on, a system call for each header costs less than copying the payloads between.
constexpr uint64_t kHopBytes = 4096;

void check_span(int64_t offset, int64_t size, size_t room) {
  if (offset < 0 || size < 0 || uint64_t(offset) + uint64_t(size) > room) {
    throw std::out_of_range("a span lies outside its buffer");
  }
}

// Records that are checked and then decoded together should stay in the first-level cache.
constexpr size_t kTogetherBytes = 16 * 1024;

// How many rows like the decoder's only one make a block.
size_t rows_within(size_t max_bytes, const Decoder& decoder, uint64_t record_bytes) {
  return max_bytes / std::max<uint64_t>(decoder.bytes, record_bytes) + 1;
}

}  // namespace

std::optional<Frame> read_block(Framer& framer, Decoder& decoder, uint64_t horizon, size_t max_rows,
                                size_t max_bytes) {
  uint64_t bytes_read = 0;
  const auto has_room = [&] {
    return decoder.rows < max_rows && bytes_read < max_bytes && decoder.bytes < max_bytes;
  };
  do {
    const Frame frame = framer.next(horizon);
    if (frame.status != Status::kGood || !decoder.add(frame.payload)) return frame;
    bytes_read += frame.length + kFramingBytes;
    if (decoder.rows == 1 && horizon > frame.offset) {
      const size_t left = (horizon - frame.offset) / bytes_read;
      decoder.expect(std::min({max_rows, left, rows_within(max_bytes, decoder, bytes_read)}));
    }
    const size_t stride = frame.length + kFramingBytes;
    while (has_room()) {
      const size_t fitting = std::min<uint64_t>(kTogetherBytes, max_bytes - bytes_read) / stride;
      const Payloads alike = framer.alike(std::min(fitting, max_rows - decoder.rows));
      const Payloads added = alike.head(decoder.add_all(alike, max_bytes));
      if (!added.count) break;
      framer.pass(added);
      bytes_read += added.count * stride;
    }
  } while (has_room());
  return {};
}

std::vector<int64_t> scan(Framer& framer, size_t count) {
  std::vector<int64_t> bounds{int64_t(framer.position())};
  uint64_t horizon = 0;
  for (; count; --count) {
    const Frame frame = framer.skip(horizon);
    if (frame.status == Status::kEnd) break;
    const uint64_t next = framer.position();
    const uint64_t stride = next - frame.offset;
    bounds.push_back(next);
    horizon = stride < kHopBytes ? next + stride * std::min(count - 1, Window::kChunk) : 0;
  }
  return bounds;
}

bool read_spans(Source& source, const int64_t* spans, size_t count, uint8_t* into, size_t room) {
  for (const int64_t* end = spans + 3 * count; spans != end;) {
    int64_t offset = spans[0], size = 0, place = spans[2];
    do {  // neighbours in both the source and the buffer take one read
      check_span(spans[2], spans[1], room);
      check_span(spans[0], spans[1], kUnknownSize);
      size += spans[1];
      spans += 3;
    } while (spans != end && spans[0] == offset + size && spans[2] == place + size);
    while (size) {
      const size_t got = source.read(offset, into + place, size);
      if (!got) return false;
      offset += got, place += got, size -= got;
    }
  }
  return true;
}

void decode_records(Bytes records, const int64_t* bounds, size_t count, Decoder& decoder,
                    size_t max_bytes) {
  for (size_t i = 0; i < count && (i == 0 || decoder.bytes < max_bytes); ++i) {
    check_span(bounds[i], 0, records.size);
    check_span(bounds[i + 1], 0, records.size);
    const int64_t size = bounds[i + 1] - bounds[i];
    check_span(bounds[i], size, records.size);
    const std::optional<Bytes> payload = unframe({records.data + bounds[i], size_t(size)});
    if (!payload || !decoder.add(*payload)) return;
    if (i == 0) decoder.expect(std::min(count, rows_within(max_bytes, decoder, size)));
  }
}

}  // namespace headrace
