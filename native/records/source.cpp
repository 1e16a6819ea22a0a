#include "source.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace headrace {

size_t FileSource::read(uint64_t offset, uint8_t* into, size_t count) {
  count = std::min<size_t>(count, 1 << 30);  // macOS refuses 2 GiB at once
  while (true) {
    const ssize_t got = pread(descriptor_, into, count, off_t(offset));
    if (got >= 0) return size_t(got);
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

Bytes Window::refill(uint64_t offset, size_t need, uint64_t horizon) {
  const uint64_t skipped = offset - start_;
  size_t held = skipped < buffer_.size() ? buffer_.size() - skipped : 0;
  if (held && skipped) std::memmove(buffer_.data(), buffer_.data() + skipped, held);
  buffer_.resize(held);
  start_ = offset;

  const uint64_t left = size_ > offset ? size_ - offset : 0;
  const uint64_t ahead = horizon > offset ? std::min<uint64_t>(horizon - offset, kChunk) : 0;
  const size_t target = std::min(std::max<uint64_t>(need, ahead), left);
  while (held < std::min(need, target)) {
    // `need` comes from the file, so memory only grows in step with the bytes that really arrive.
    const size_t room = std::min(target, std::max(2 * held, kChunk));
    buffer_.reserve(room);
    const size_t got = source_.read(offset + held, buffer_.data() + held, room - held);
    if (!got) break;
    buffer_.resize(held += got);
  }
  return {buffer_.data(), held};
}

}  // namespace headrace
