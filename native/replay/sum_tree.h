// Sums of weights, by which one is drawn in proportion to its size.
#pragma once

#include <cstddef>
#include <vector>

namespace headrace::replay {

// A node's children fill one cache line. Each sum is made anew from them, so no error builds up.
class SumTree {
 public:
  static constexpr size_t kFan = 8;

  explicit SumTree(size_t leaves) {
    for (size_t count = leaves; count; count = count > kFan ? groups(count) : 0) {
      starts_.push_back(size_);
      size_ += groups(count) * kFan;
    }
  }

  size_t bytes() const { return size_ * sizeof(double); }
  void place(double* nodes) { nodes_ = nodes; }
  double* leaves() const { return nodes_; }
  double total() const { return sum(nodes_ + starts_.back()); }

  // For after the leaves from `first` to `last` have changed.
  void refresh(size_t first, size_t last) {
    for (size_t level = 1; level < starts_.size(); ++level) {
      first /= kFan, last /= kFan;
      for (size_t node = first; node <= last; ++node) {
        nodes_[starts_[level] + node] = sum(nodes_ + starts_[level - 1] + node * kFan);
      }
    }
  }

  // For each point between 0 and `total`, the leaf that covers it, whose weight is never 0. The
  // points go down a level together, so that their reads from memory overlap.
  template <class Index>
  void find(double* points, Index* found, size_t count) const {
    for (size_t i = 0; i < count; ++i) found[i] = 0;
    for (size_t level = starts_.size(); level--;) {
      for (size_t i = 0; i < count; ++i) {
        const double* children = nodes_ + starts_[level] + found[i] * kFan;
        double before[kFan + 1] = {0};
        size_t child = 0;
        for (size_t c = 0; c < kFan; ++c) {
          before[c + 1] = before[c] + children[c];
          child += before[c + 1] <= points[i];
        }
        if (child == kFan) {  // Rounding has carried the point past the end.
          while (--child && !(children[child] > 0)) {}
        }
        points[i] -= before[child];
        found[i] = Index(found[i] * kFan + child);
        if (level) __builtin_prefetch(nodes_ + starts_[level - 1] + found[i] * kFan);
      }
    }
  }

 private:
  static size_t groups(size_t count) { return (count + kFan - 1) / kFan; }
  static double sum(const double* c) { return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7])); }

  std::vector<size_t> starts_;
  size_t size_ = 0;
  double* nodes_ = nullptr;
};

}  // namespace headrace::replay
