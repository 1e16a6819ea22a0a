// The changes to a ring: new steps, and new weights.
#include <algorithm>
#include <cstring>

#include "ring.h"

namespace headrace::replay {
namespace {

bool starts(const Chunk& chunk, size_t step) { return chunk.is_first && chunk.is_first[step]; }

bool ends(const Chunk& chunk, size_t step) {
  if (chunk.is_last) return chunk.is_last[step];
  return step + 1 == chunk.length || starts(chunk, step + 1);
}

int64_t longest_episode(const Chunk& chunk, int64_t length) {
  int64_t longest = 0;
  for (size_t step = 0; step < chunk.length; ++step) {
    length = starts(chunk, step) ? 1 : length + 1;
    longest = std::max(longest, length);
    if (ends(chunk, step)) length = 0;
  }
  return longest;
}

}  // namespace

int64_t Ring::add(const Chunk& chunk, uint32_t stream) {
  if (const int64_t longest = longest_episode(chunk, streams[stream].length); longest > capacity) return longest;
  for (size_t start = 0; start < chunk.length; start += capacity) {
    add_part(chunk, start, uint32_t(std::min<size_t>(capacity, chunk.length - start)), stream);
  }
  return 0;
}

void Ring::add_part(const Chunk& chunk, size_t start, uint32_t count, uint32_t number) {
  Stream& stream = streams[number];
  const int64_t first = header->added;
  header->before.number = number, header->before.stream = stream;
  in_order();
  header->before.added = first;
  set_changing(true);
  for (; header->streams <= number; ++header->streams) orphans[header->streams] = kNone;
  evict_before(first + count - capacity);

  const uint32_t first_slot = slot_of(first);
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t slot = after(first_slot, i);
    const size_t step = start + i;
    for (size_t c = 0; c < fields.size(); ++c) {
      std::memcpy(row(slot) + fields[c].offset, chunk.columns[c] + step * fields[c].bytes, fields[c].bytes);
    }
    if (starts(chunk, step)) cut_off(stream);
    const int64_t id = first + i;
    const uint32_t back = stream.length ? uint32_t(std::min<int64_t>(id - stream.newest, capacity)) : Links::kFirst;
    if (back && stream.newest >= header->oldest) links[after(slot, capacity - back)].ahead = back;
    if (back && stream.newest < header->oldest) orphans[number] = id;
    const bool is_last = ends(chunk, step);
    links[slot] = {back, is_last ? Links::kLast : Links::kOpen};
    stream = {is_last ? 0 : stream.length + 1, id};
    stream_of_[slot] = uint16_t(number);
    if (has_weights) tree.leaves()[slot] = header->highest;
  }
  if (has_weights) {
    const uint32_t last_slot = after(first_slot, count - 1);
    if (last_slot < first_slot) tree.refresh(0, last_slot);
    tree.refresh(first_slot, last_slot < first_slot ? capacity - 1 : last_slot);
  }
  in_order();
  header->added = first + count;
  set_changing(false);
}

void Ring::evict_before(int64_t id) {
  for (int64_t old = header->oldest; old < id; ++old) {
    const uint32_t slot = slot_of(old);
    if (links[slot].has_next()) orphans[stream_of_[slot]] = old + links[slot].ahead;
  }
  header->oldest = std::max(header->oldest, id);
  in_order();
}

void Ring::cut_off(Stream& stream) {
  if (stream.length && stream.newest >= header->oldest) links[slot_of(stream.newest)].ahead = Links::kCutOff;
  stream.length = 0;
}

void Ring::set_weights(const int64_t* ids, const double* weights, size_t count) {
  set_changing(true);
  const uint32_t start = slot_of(header->oldest);
  for (size_t i = 0; i < count; ++i) {
    if (ids[i] < header->oldest) continue;
    const uint32_t slot = after(start, uint32_t(ids[i] - header->oldest));
    header->highest = std::max(header->highest, weights[i]);
    in_order();
    tree.leaves()[slot] = weights[i];
    tree.refresh(slot, slot);
  }
  set_changing(false);
}

}  // namespace headrace::replay
