// A step *fits* unless its offsets reach a step that is overwritten, or has not come yet. Few do
// not, so a draw that meets one is made again. Where most do not, those that fit are listed.
#include "drawing.h"

#include <algorithm>
#include <cstring>

namespace headrace::replay {
namespace {

// It marks a pick that was clamped to an end of its episode.
constexpr uint32_t kOutside = 0x80000000;

// With less than one draw in so many fitting, it is time for the list.
constexpr size_t kMostTries = 16;

// SplitMix64.
uint64_t next(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

double fraction(uint64_t& state) { return double(int64_t(next(state) >> 11)) * 0x1p-53; }

// The ring as it is during one hold of the lock.
class View {
 public:
  View(const Ring& ring, const Reach& reach)
      : ring_(ring), reach_(reach), oldest_(ring.header->oldest), start_(ring.slot_of(oldest_)), spare_(reach.size()) {}

  uint32_t slot(uint32_t place) const { return ring_.after(start_, place); }
  double weight(uint32_t place) const { return ring_.has_weights ? ring_.tree.leaves()[slot(place)] : 1; }

  // Whether the step fits. If so, this has filled `picks`, and `place` is the earliest of them.
  bool locate(uint32_t& place, uint32_t* picks) const {
    const uint32_t own = *picks++ = slot(place);
    uint32_t at = own;
    int64_t walked = 0;
    for (const int64_t distance : reach_.behind) {
      for (; walked < distance && ring_.links[at].back != Links::kFirst; ++walked) {
        if (ring_.links[at].back > place) return false;
        at = slot(place -= ring_.links[at].back);
      }
      *picks++ = at | (walked < distance ? kOutside : 0);
    }
    at = own, walked = 0;
    for (const int64_t distance : reach_.ahead) {
      for (; walked < distance && ring_.links[at].ahead < Links::kCutOff; ++walked) {
        if (ring_.links[at].ahead == Links::kOpen) return false;
        at = ring_.after(at, ring_.links[at].ahead);
      }
      *picks++ = at | (walked < distance ? kOutside : 0);
    }
    return true;
  }

  bool fits(uint32_t place) { return locate(place, spare_.data()); }

  // Steps that do not fit lie just before a stream's newest, or just after its orphan.
  double unfit_weight() const {
    const int64_t behind = reach_.behind.empty() ? 0 : reach_.behind.back();
    const int64_t ahead = reach_.ahead.empty() ? 0 : reach_.ahead.back();
    double sum = 0;
    for (uint32_t number = 0; number < ring_.header->streams; ++number) {
      const Stream& stream = ring_.streams[number];
      int64_t counted_from = ring_.header->added, id = stream.newest;
      for (int64_t n = 0; n < std::min(ahead, stream.length) && id >= oldest_; ++n) {
        sum += weight(uint32_t((counted_from = id) - oldest_));
        id -= links_of(id).back;
      }
      id = ring_.orphans[number];
      for (int64_t n = 0; n < behind && id >= oldest_ && id < counted_from; ++n) {
        sum += weight(uint32_t(id - oldest_));
        id = links_of(id).has_next() ? id + links_of(id).ahead : kNone;
      }
    }
    return sum;
  }

  void propose(uint64_t& random, uint32_t* places, size_t count) {
    if (!listed_.empty()) {
      for (size_t i = 0; i < count; ++i) {
        const auto found = std::upper_bound(sums_.begin(), sums_.end() - 1, fraction(random) * sums_.back());
        places[i] = listed_[size_t(found - sums_.begin())];
      }
    } else if (ring_.has_weights) {
      std::vector<double> points(count);
      const double total = ring_.tree.total();
      for (double& point : points) point = fraction(random) * total;
      ring_.tree.find(points.data(), places, count);
      for (size_t i = 0; i < count; ++i) places[i] = ring_.after(places[i], ring_.capacity - start_);
    } else {
      const uint32_t held = ring_.held();
      for (size_t i = 0; i < count; ++i) places[i] = uint32_t((__uint128_t(next(random)) * held) >> 64);
    }
    for (size_t i = 0; i < count; ++i) __builtin_prefetch(ring_.links + slot(places[i]));
  }

  // From now on, only steps that fit are proposed. It gives the sum of their weights.
  double list() {
    double sum = 0;
    for (uint32_t place = 0; place < ring_.held(); ++place) {
      if (!(weight(place) > 0) || !fits(place)) continue;
      listed_.push_back(place);
      sums_.push_back(sum += weight(place));
    }
    return sum;
  }

 private:
  const Links& links_of(int64_t id) const { return ring_.links[slot(uint32_t(id - oldest_))]; }

  const Ring& ring_;
  const Reach& reach_;
  const int64_t oldest_;
  const uint32_t start_;
  std::vector<uint32_t> spare_, listed_;
  std::vector<double> sums_;
};

// With `kBytes` known, a small copy is one instruction. 0 stands for any size.
template <size_t kBytes>
void copy_column(const Ring& ring, const Output& output, const uint32_t* picks, size_t stride, size_t start, size_t stop) {
  const size_t bytes = kBytes ? kBytes : output.field.bytes, row_bytes = ring.row_bytes, width = output.picks->size();
  const uint32_t* wanted = output.picks->data();
  const char* from = ring.row(0) + output.field.offset;
  char *values = output.values + start * width * bytes, *valid = output.valid + start * width;
  for (size_t row = start; row < stop; ++row) {
    for (size_t i = 0; i < width; ++i, values += bytes) {
      const uint32_t pick = picks[row * stride + wanted[i]];
      std::memcpy(values, from + (pick & ~kOutside) * row_bytes, bytes);
      *valid++ = !(pick & kOutside);
    }
  }
}

}  // namespace

Reach::Reach(std::vector<int64_t> offsets) {
  std::sort(offsets.begin(), offsets.end());
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
  for (const int64_t offset : offsets) {
    if (offset) (offset < 0 ? behind : ahead).push_back(std::abs(offset));
  }
  std::reverse(behind.begin(), behind.end());
}

uint32_t Reach::pick_of(int64_t offset) const {
  const auto& side = offset < 0 ? behind : ahead;
  const size_t index = size_t(std::lower_bound(side.begin(), side.end(), std::abs(offset)) - side.begin());
  return offset ? uint32_t(1 + (offset < 0 ? 0 : behind.size()) + index) : 0;
}

Batch::Batch(const Ring& ring, const Reach& reach, size_t size, int64_t* ids, double* probabilities)
    : ring_(ring), reach_(reach), size_(size), ids_(ids), probabilities_(probabilities), picks_(size * reach.size()), earliest_(size) {}

bool Batch::draw(uint64_t seed) {
  uint64_t draws = ring_.header->draws;
  random_ = next(seed) ^ next(draws);
  const bool is_drawn = draw(nullptr);
  ring_.header->draws += is_drawn;  // How long a reader had to wait must not change later draws.
  return is_drawn;
}

// Null stands for all rows.
bool Batch::draw(const std::vector<size_t>* rows) {
  if (!ring_.held()) return false;
  View view(ring_, reach_);
  double total = 0;
  if (ring_.has_weights) {
    total = ring_.tree.total() - view.unfit_weight();
    if (!(total * kMostTries > ring_.tree.total()) && !(total = view.list())) return false;
  }
  const size_t count = rows ? rows->size() : size_;
  const int64_t oldest = ring_.header->oldest;
  std::vector<uint32_t> places(count);
  size_t patience = kMostTries * (count + 8);
  for (size_t done = 0; done < count;) {
    const size_t wanted = count - done;
    if (!ring_.has_weights && patience < wanted) {
      if (!view.list()) return false;
      patience = count;
    }
    patience -= wanted;
    view.propose(random_, places.data(), wanted);
    for (size_t i = 0; i < wanted; ++i) {
      const size_t row = rows ? (*rows)[done] : done;
      uint32_t earliest = places[i];
      if (!view.locate(earliest, &picks_[row * reach_.size()])) continue;
      __builtin_prefetch(ring_.row(view.slot(places[i])));
      earliest_[row] = oldest + earliest;
      if (ids_) ids_[row] = oldest + places[i], probabilities_[row] = view.weight(places[i]) / total;
      ++done;
    }
  }
  return true;
}

bool Batch::mend(const std::vector<Output>& outputs) {
  std::vector<size_t> rows;
  for (size_t row = 0; row < size_; ++row) {
    if (earliest_[row] < ring_.header->oldest) rows.push_back(row);
  }
  if (!rows.empty() && !draw(&rows)) return false;
  for (const size_t row : rows) copy(outputs, row, row + 1);
  return true;
}

void Batch::copy(const std::vector<Output>& outputs, size_t start, size_t stop) const {
  for (const Output& output : outputs) {
    const size_t bytes = output.field.bytes;
    const auto each = bytes == 1    ? copy_column<1>
                      : bytes == 4  ? copy_column<4>
                      : bytes == 8  ? copy_column<8>
                      : bytes == 16 ? copy_column<16>
                                    : copy_column<0>;
    each(ring_, output, picks_.data(), reach_.size(), start, stop);
  }
}

}  // namespace headrace::replay
