// Views of bytes, and a buffer whose memory can be given to NumPy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <utility>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values are copied as they are stored");

namespace headrace {

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;

  const uint8_t* end() const { return data + size; }
  std::string_view chars() const { return {reinterpret_cast<const char*>(data), size}; }
};

// Payloads of one size, evenly spaced.
struct Payloads {
  const uint8_t* first = nullptr;
  size_t size = 0, stride = 0, count = 0;

  Bytes operator[](size_t index) const { return {first + index * stride, size}; }
  Payloads head(size_t most) const { return {first, size, stride, std::min(count, most)}; }
  Payloads from(size_t index) const { return {first + index * stride, size, stride, count - index}; }
};

template <typename T>
T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Unlike a vector, it leaves new memory untouched, and grows in place where the allocator can.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        capacity_(std::exchange(other.capacity_, 0)) {}
  ~Buffer() { std::free(data_); }

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  void reserve(size_t capacity) {
    if (capacity > capacity_) reallocate(capacity);
  }

  void resize(size_t size) {
    reserve(size);
    size_ = size;
  }

  // Adds `count` bytes for the caller to fill.
  uint8_t* extend(size_t count) {
    if (count > capacity_ - size_ || !data_) reallocate(std::max(size_ + count, size_ + size_ / 2));
    size_ += count;
    return data_ + size_ - count;
  }

  void append(Bytes bytes) {
    if (bytes.size) std::memcpy(extend(bytes.size), bytes.data, bytes.size);
  }

  // The memory, for the caller to `free`. A small surplus stays, so that the allocator can use the
  // same block for the next buffer instead of fresh pages.
  uint8_t* release() {
    if (!data_ || capacity_ - size_ > size_ / 4) reallocate(size_);
    size_ = capacity_ = 0;
    return std::exchange(data_, nullptr);
  }

 private:
  void reallocate(size_t capacity) {
    void* moved = std::realloc(data_, std::max<size_t>(capacity, 1));
    if (!moved) throw std::bad_alloc();
    data_ = static_cast<uint8_t*>(moved);
    capacity_ = capacity;
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace headrace
