// Decoders gather payloads, from any container, into the rows of one block.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "example.h"

namespace headrace {

// Why a payload was refused. Python puts it into words.
struct Refusal {
  const char* reason = "";
  size_t column = 0;
  int64_t step = -1;               // in a feature list
  std::vector<std::string> found;  // a count, a kind, a value or the keys, as `reason` needs
};

class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  virtual ~Decoder() = default;

  // Adds a row; or adds nothing, sets `refusal` and returns false.
  virtual bool add(Bytes payload) = 0;

  // Adds the first of `payloads`, up to one that is refused or about `max_bytes`, and says how many.
  size_t add_all(Payloads payloads, size_t max_bytes);

  // Makes room for `count` rows like those so far.
  virtual void expect(size_t count) = 0;

  size_t rows = 0;
  size_t bytes = 0;  // about what the rows will take up in Python
  Refusal refusal;

 private:
  // A short cut for the first of `payloads`, if they are like the last row. It may add none.
  virtual size_t add_like_last(Payloads) { return 0; }
};

// Byte strings, end to end.
struct Strings {
  Buffer contents;
  std::vector<size_t> ends;

  void add(Bytes bytes) {
    contents.append(bytes);
    ends.push_back(contents.size());
  }

  Bytes operator[](size_t index) const {
    const size_t start = index ? ends[index - 1] : 0;
    return {contents.data() + start, ends[index] - start};
  }

  void truncate(size_t count) {
    ends.resize(count);
    contents.resize(count ? ends.back() : 0);
  }
};

// Keeps payloads whole. With `examples`, it takes only those that parse.
class PayloadDecoder final : public Decoder {
 public:
  explicit PayloadDecoder(bool examples) : examples(examples) {}

  bool add(Bytes payload) override;
  void expect(size_t count) override;
  void clear();

  const bool examples;
  Strings payloads;

 private:
  Example example_;
};

// Names a feature list even where the context has a feature with the same key.
constexpr std::string_view kListPrefix = "feature_lists/";

constexpr int64_t kVaries = -1;

struct ColumnSpec {
  std::string name;
  Kind kind;
  std::vector<int64_t> shape;  // sizes or `kVaries`; in a feature list, the first axis is the steps
  bool has_default = false;
  bool is_text = false;
  bool is_half = false;  // the floats have to fit 16 bits
  int64_t least = INT64_MIN, most = INT64_MAX;
};

// The numbers of values that fill some axes.
struct Extent {
  Extent(const std::vector<int64_t>& shape, size_t first_axis);

  bool admits(uint64_t count) const { return varying && size ? count % size == 0 : count == size; }

  uint64_t size = 1;  // of the fixed axes together
  int varying = 0;
};

struct Column {
  explicit Column(ColumnSpec column_spec);

  size_t width() const { return spec.kind == Kind::kFloat ? sizeof(float) : sizeof(int64_t); }
  void truncate(size_t rows, size_t values);

  ColumnSpec spec;
  Extent whole, step;

  size_t value_count = 0;
  Buffer numbers;
  Strings strings;
  std::vector<int64_t> defaulted;  // the rows whose values are filler
  std::vector<int64_t> ends;       // if the shape varies: where each row's values end
  // If a step's size varies: each row's number of steps, or -1 if it is no feature list, and the
  // number of values in each step.
  std::vector<int64_t> step_counts, step_sizes;
};

// Checks the features that were asked for, and lays their values end to end.
class ColumnDecoder final : public Decoder {
 public:
  explicit ColumnDecoder(const std::vector<ColumnSpec>& specs);

  bool add(Bytes payload) override;
  void expect(size_t count) override;
  void clear();

  std::vector<Column> columns;

 private:
  struct Match {
    const Entry* feature;
    const Entry* list;
    size_t values_before;
  };

  size_t add_like_last(Payloads payloads) override;
  bool is_copied(size_t index) const;
  void take_back(size_t last_column);
  void match_entries();
  void match(std::string_view name, const Entry& entry, size_t guess);
  bool add_feature(Column& column, const Entry* entry);
  bool add_list(Column& column, const Entry& entry);
  bool add_values(Column& column, const Feature& feature, const Extent& extent);
  void add_filler(Column& column);
  bool refuse(const char* reason, std::vector<std::string> found = {});

  Example example_;
  std::unordered_map<std::string_view, size_t> by_name_;
  std::vector<size_t> guesses_;  // the column that each entry of the last payload went to
  std::vector<Match> matches_;
  std::string prefixed_;
  bool accepted_ = false;  // the payload that `example_` holds
};

}  // namespace headrace
