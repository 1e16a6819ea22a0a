// Where bytes come from, and a window that slides over them.
#pragma once

#include "../common/bytes.h"

namespace headrace {

constexpr uint64_t kUnknownSize = INT64_MAX;

class Source {
 public:
  virtual ~Source() = default;

  // Reads up to `count` bytes and says how many; none only at the end.
  virtual size_t read(uint64_t offset, uint8_t* into, size_t count) = 0;
};

// An open file. It is read, not mapped: a mapped file that gets truncated kills the process.
class FileSource final : public Source {
 public:
  explicit FileSource(int descriptor) : descriptor_(descriptor) {}

  // Throws `std::system_error`.
  size_t read(uint64_t offset, uint8_t* into, size_t count) override;

 private:
  int descriptor_;
};

// Offsets only ever go forward. As long as none jumps past what the window holds, the source is
// read strictly in order, so it can be a decompressor.
class Window {
 public:
  // Small enough to stay in the second-level cache between being read and being parsed.
  static constexpr size_t kChunk = 256 * 1024;

  Window(Source& source, uint64_t size) : source_(source), size_(size) {}

  uint64_t size() const { return size_; }

  // The bytes from `offset` on, valid until the next call: at least `need`, unless the source ends
  // first. If it has to read, it reads ahead by a chunk, but not past the offset `horizon`.
  Bytes view(uint64_t offset, size_t need, uint64_t horizon) {
    if (offset - start_ + need > buffer_.size()) return refill(offset, need, horizon);
    return held(offset);
  }

  // Those that need no read. `offset` lies within the last view, or at its end.
  Bytes held(uint64_t offset) const {
    const uint64_t skipped = offset - start_;
    return {buffer_.data() + skipped, buffer_.size() - skipped};
  }

 private:
  Bytes refill(uint64_t offset, size_t need, uint64_t horizon);

  Source& source_;
  uint64_t size_;
  uint64_t start_ = 0;
  Buffer buffer_;
};

}  // namespace headrace
