// Draws steps from a ring, finds those at their offsets, and copies them out.
#pragma once

#include "ring.h"

namespace headrace::replay {

// The distinct offsets of a sample. A sample's *picks* are the slots at these: first its own, then
// those `behind`, then those `ahead`.
struct Reach {
  std::vector<int64_t> behind, ahead;  // ascending distances

  explicit Reach(std::vector<int64_t> offsets);
  size_t size() const { return 1 + behind.size() + ahead.size(); }
  uint32_t pick_of(int64_t offset) const;
};

// One column of a batch.
struct Output {
  Field field;
  const std::vector<uint32_t>* picks;
  char *values, *valid;
};

class Batch {
 public:
  // `ids` and `probabilities` are null for a ring with no weights.
  Batch(const Ring& ring, const Reach& reach, size_t size, int64_t* ids, double* probabilities);

  // These two need the lock, and give false if no step can be drawn.
  bool draw(uint64_t seed);
  // Replaces the samples whose steps were overwritten while they were copied without the lock.
  bool mend(const std::vector<Output>& outputs);

  void copy(const std::vector<Output>& outputs) const { copy(outputs, 0, size_); }

 private:
  bool draw(const std::vector<size_t>* rows);
  void copy(const std::vector<Output>& outputs, size_t start, size_t stop) const;

  const Ring& ring_;
  const Reach& reach_;
  const size_t size_;
  int64_t* const ids_;
  double* const probabilities_;
  uint64_t random_ = 0;
  std::vector<uint32_t> picks_;
  std::vector<int64_t> earliest_;  // the least id that each sample reads
};

}  // namespace headrace::replay
