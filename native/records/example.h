// Finds where the values of an Example or SequenceExample lie, and copies none of them.
//
// It accepts what the protobuf library accepts as a SequenceExample, and reads it the same way:
// repeated messages are merged, unknown fields skipped, and numbers may be packed or not.
#pragma once

#include <vector>

#include "../common/bytes.h"

namespace headrace {

// The values are the field numbers in a Feature.
enum class Kind : uint8_t { kNone, kBytes, kFloat, kInt };

// A stretch of the payload: one bytes value, or any number of floats or varints.
struct Run {
  uint32_t offset, size;
  uint32_t varints;
};

struct Feature {
  Kind kind;
  uint32_t count;  // of values
  uint32_t first_run, end_run;
};

// A named feature, or a named feature list with a feature for each step.
struct Entry {
  std::string_view key;
  uint32_t key_offset;
  bool is_list;
  uint32_t first_feature, end_feature;

  uint32_t steps() const { return end_feature - first_feature; }
};

// One object parses any number of payloads, reusing its memory.
class Example {
 public:
  // False if `payload` is malformed. The results point into it.
  bool parse(Bytes payload);

  // Whether the payload differed from the one before in its values only. All else is as it was.
  bool same_layout() const { return same_layout_; }

  // In the order stored. Of two features or two lists with one key, the later counts.
  const std::vector<Entry>& entries() const { return entries_; }

  const Feature& feature(const Entry& entry, uint32_t step = 0) const {
    return features_[entry.first_feature + step];
  }

  Bytes run(uint32_t index) const { return {base_ + runs_[index].offset, runs_[index].size}; }

  // Writes `feature.count` floats or 64-bit integers, whichever it holds.
  void copy_numbers(const Feature& feature, uint8_t* into) const {
    copy_numbers(feature, {base_, size_, 0, 1}, into);
  }

  // How many of the first `payloads` would have the `same_layout`.
  size_t count_with_same_layout(Payloads payloads) const;

  // Writes the feature's numbers from each of those, end to end.
  void copy_numbers(const Feature& feature, Payloads payloads, uint8_t* into) const;

 private:
  struct Word {
    size_t offset;
    uint64_t mask, bits;
  };

  bool has_known_layout(Bytes payload) const;
  void learn_layout(Bytes payload);
  void learn_stretch(Bytes payload, size_t start, size_t stop);
  bool parse_example(Bytes payload);
  bool parse_map(Bytes message, bool of_lists);
  bool parse_entry(Bytes message, bool is_list);
  bool parse_feature_list(Bytes message);
  bool parse_feature(Bytes message, int depth);
  bool parse_values(Bytes message, int depth, Feature& feature);
  void start_feature();

  const uint8_t* base_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<Feature> features_;
  std::vector<Run> runs_;

  size_t size_ = 0;
  bool has_varints_ = false;
  std::vector<Word> skeleton_;  // the payload without its runs, or empty
  bool same_layout_ = false;
};

bool is_utf8(Bytes bytes);

}  // namespace headrace
