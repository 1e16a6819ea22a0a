// The ring's memory, its lock, and its repair after a death.
#include "ring.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace headrace::replay {
namespace {

// The parts start at multiples of this, which suits every size of page.
constexpr size_t kAlignment = 1 << 16;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

void resize(int file, size_t bytes) {
  if (ftruncate(file, off_t(bytes)) < 0) throw std::system_error(errno, std::generic_category());
}

char* map(int file, size_t offset, size_t bytes) {
  void* start = mmap(nullptr, aligned(bytes + 1), PROT_READ | PROT_WRITE, MAP_SHARED, file, off_t(offset));
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  return static_cast<char*>(start);
}

void unmap(char* start, size_t bytes) { munmap(start, aligned(bytes + 1)); }

constexpr size_t kDescriptionAt = kAlignment;
constexpr size_t kStreamsAt = kDescriptionAt + kMostDescription;
constexpr size_t kOrphansAt = kStreamsAt + kMostStreams * sizeof(Stream);
constexpr size_t kWritersAt = kOrphansAt + kMostStreams * sizeof(int64_t);
constexpr size_t kLinksAt = kWritersAt + kMostStreams * sizeof(uint64_t);

size_t stream_numbers_at(size_t capacity) { return kLinksAt + aligned(capacity * sizeof(Links)); }
size_t tree_at(size_t capacity) { return stream_numbers_at(capacity) + aligned(capacity * sizeof(uint16_t)); }

}  // namespace

Ring::Ring(int file, uint32_t capacity, bool has_weights, bool is_new)
    : capacity(capacity),
      has_weights(has_weights),
      tree(has_weights ? capacity : 0),
      file_(file),
      control_bytes_(tree_at(capacity) + aligned(tree.bytes())),
      control_(map(file, 0, control_bytes_)),
      lock_(&reinterpret_cast<Header*>(control_)->mutex, file) {
  header = reinterpret_cast<Header*>(control_);
  description_ = control_ + kDescriptionAt;
  streams = reinterpret_cast<Stream*>(control_ + kStreamsAt);
  orphans = reinterpret_cast<int64_t*>(control_ + kOrphansAt);
  writers = reinterpret_cast<uint64_t*>(control_ + kWritersAt);
  links = reinterpret_cast<Links*>(control_ + kLinksAt);
  stream_of_ = reinterpret_cast<uint16_t*>(control_ + stream_numbers_at(capacity));
  tree.place(reinterpret_cast<double*>(control_ + tree_at(capacity)));
  if (!is_new) return;
  resize(file, control_bytes_);
  lock_.initialise();
  header->highest = 1;
  header->before.added = kNone;
}

Ring::~Ring() {
  unmap(control_, control_bytes_);
  if (rows_) unmap(rows_, capacity * row_bytes);
}

void Ring::define(const std::string& description, size_t bytes) {
  if (description.size() > kMostDescription) throw std::length_error("The columns' names are too long.");
  if (header->description_size) return;  // Another process was first.
  resize(file_, control_bytes_ + capacity * bytes + 1);
  std::memcpy(description_, description.data(), description.size());
  in_order();
  header->description_size = description.size();
}

void Ring::map_rows(std::vector<Field> all) {
  const size_t bytes = all.back().offset + all.back().bytes;
  rows_ = map(file_, control_bytes_, capacity * bytes);
  row_bytes = bytes;
  fields = std::move(all);
}

bool Ring::lock(bool wait) {
  if (!lock_.acquire(wait)) return false;
  if (header->is_changing) repair();
  return true;
}

// An add that was cut short is undone, though the steps that made room for it stay evicted. A death
// in here only makes the next process start over.
void Ring::repair() {
  auto& before = header->before;
  if (before.added == header->added) {
    const Stream& stream = streams[before.number] = before.stream;
    if (stream.length && stream.newest >= header->oldest) links[slot_of(stream.newest)].ahead = Links::kOpen;
  }
  in_order();
  before.added = kNone;
  derive();
  set_changing(false);
}

// Works out all that follows from the steps: the orphans and the sums.
void Ring::derive() {
  std::fill_n(orphans, header->streams, kNone);
  const uint32_t start = slot_of(header->oldest);
  for (uint32_t place = 0; place < held(); ++place) {
    const uint32_t slot = after(start, place);
    if (links[slot].back > place) orphans[stream_of_[slot]] = header->oldest + place;
  }
  if (!has_weights) return;
  for (uint32_t place = held(); place < capacity; ++place) tree.leaves()[after(start, place)] = 0;
  tree.refresh(0, capacity - 1);
}

}  // namespace headrace::replay
