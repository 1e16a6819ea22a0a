// A ring as a whole: to and from a file, and as episodes. `episodes/replay/saving.py` has the format.
#include <unistd.h>

#include <algorithm>

#include "ring.h"

namespace headrace::replay {
namespace {

constexpr size_t kMostAtOnce = 1 << 30;

template <class Transfer>
void transfer_all(char* data, size_t bytes, Transfer transfer) {
  while (bytes) {
    const ssize_t done = transfer(data, std::min(bytes, kMostAtOnce));
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) throw std::system_error(done ? errno : EIO, std::generic_category());
    data += done, bytes -= size_t(done);
  }
}

}  // namespace

template <class Visit>
void Ring::each_section(Visit visit) const {
  const size_t start = slot_of(header->oldest), before_wrap = std::min<size_t>(held(), capacity - start);
  const auto oldest_first = [&](void* slots, size_t bytes) {
    if (!held()) return;
    visit(static_cast<char*>(slots) + start * bytes, before_wrap * bytes);
    visit(static_cast<char*>(slots), (held() - before_wrap) * bytes);
  };
  visit(reinterpret_cast<char*>(streams), header->streams * sizeof(Stream));
  oldest_first(links, sizeof(Links));
  oldest_first(stream_of_, sizeof(uint16_t));
  if (has_weights) oldest_first(tree.leaves(), sizeof(double));
  oldest_first(rows_, row_bytes);
}

void Ring::write(int file) const {
  each_section([&](char* data, size_t bytes) {
    transfer_all(data, bytes, [&](char* from, size_t most) { return ::write(file, from, most); });
  });
}

bool Ring::read(int file, int64_t offset, const Counters& counters) {
  if (counters.oldest < 0 || counters.added < counters.oldest || counters.added - counters.oldest > capacity ||
      counters.streams > kMostStreams || !(counters.highest >= 1 && counters.highest <= kMostWeight) ||
      (counters.added && !rows_)) {
    return false;
  }
  static_cast<Counters&>(*header) = counters;
  each_section([&](char* data, size_t bytes) {
    transfer_all(data, bytes, [&](char* to, size_t most) {
      const ssize_t done = pread(file, to, most, offset);
      offset += std::max<ssize_t>(done, 0);
      return done;
    });
  });
  if (!is_sound()) return false;
  derive();
  return true;
}

// All that the walks along the links rely on.
bool Ring::is_sound() const {
  const uint32_t start = slot_of(header->oldest);
  std::vector<int64_t> previous(header->streams, kNone);  // the place of each stream's last step so far
  std::vector<int64_t> lengths(header->streams, 0);       // what is held of each stream's last episode
  std::vector<bool> has_start(header->streams);
  for (uint32_t place = 0; place < held(); ++place) {
    const uint32_t slot = after(start, place), number = stream_of_[slot], back = links[slot].back;
    if (number >= header->streams || back > capacity) return false;
    if (has_weights && !(tree.leaves()[slot] >= 0 && tree.leaves()[slot] <= header->highest)) return false;
    if (previous[number] == kNone) {
      if (back != Links::kFirst && back <= place) return false;
    } else {
      const uint32_t ahead = links[after(start, uint32_t(previous[number]))].ahead;
      if (back == Links::kFirst ? ahead < Links::kCutOff : ahead != back || place - previous[number] != back) return false;
    }
    previous[number] = place;
    if (back == Links::kFirst) lengths[number] = 0, has_start[number] = true;
    ++lengths[number];
  }
  for (uint32_t number = 0; number < header->streams; ++number) {
    const Stream& stream = streams[number];
    if (stream.length < 0 || stream.length > capacity || stream.newest < 0) return false;
    if (previous[number] == kNone) {
      if (stream.length && stream.newest >= header->oldest) return false;
      continue;
    }
    const uint32_t ahead = links[after(start, uint32_t(previous[number]))].ahead;
    if (!stream.length && ahead < Links::kCutOff) return false;
    if (stream.length && (ahead != Links::kOpen || stream.newest != header->oldest + previous[number])) return false;
    if (stream.length && (has_start[number] ? stream.length != lengths[number] : stream.length <= lengths[number])) return false;
  }
  return true;
}

void Ring::finished(std::vector<int64_t>& ids, std::vector<int64_t>& lengths) const {
  for (int64_t first = header->oldest; first < header->added; ++first) {
    if (links[slot_of(first)].back != Links::kFirst) continue;
    const size_t before = ids.size();
    for (ids.push_back(first); links[slot_of(ids.back())].has_next();) {
      ids.push_back(ids.back() + links[slot_of(ids.back())].ahead);
    }
    if (links[slot_of(ids.back())].ahead == Links::kLast) {
      lengths.push_back(int64_t(ids.size() - before));
    } else {
      ids.resize(before);
    }
  }
}

}  // namespace headrace::replay
