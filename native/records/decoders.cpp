#include "decoders.h"

#include <cmath>
#include <cstdio>

namespace headrace {
namespace {

constexpr size_t kObjectBytes = 40;  // a pointer to a small Python object, and the object
constexpr size_t kArrayBytes = 120;
constexpr float kHalfOverflow = 65520;  // the least value that rounds to infinity in 16 bits

const char* name_of(Kind kind) {
  return kind == Kind::kBytes ? "bytes" : kind == Kind::kFloat ? "float" : "int64";
}

// The first of `count` numbers that the column's dtype cannot hold, in print; or nothing.
std::string first_misfit(const ColumnSpec& spec, const uint8_t* numbers, size_t count) {
  if (!spec.is_half && spec.least == INT64_MIN && spec.most == INT64_MAX) return {};
  for (size_t i = 0; i < count; ++i) {
    if (spec.kind == Kind::kInt) {
      const auto value = load<int64_t>(numbers + i * sizeof(int64_t));
      if (value < spec.least || value > spec.most) return std::to_string(value);
    } else {
      const auto value = load<float>(numbers + i * sizeof(float));
      if (std::fabs(value) < kHalfOverflow || !std::isfinite(value)) continue;
      char printed[32];
      std::snprintf(printed, sizeof printed, "%g", value);
      return printed;
    }
  }
  return {};
}

}  // namespace

size_t Decoder::add_all(Payloads payloads, size_t max_bytes) {
  size_t done = 0;
  while (done < payloads.count && bytes < max_bytes) {
    const size_t like_last = add_like_last(payloads.from(done));
    if (!like_last && !add(payloads[done])) break;
    done += std::max<size_t>(like_last, 1);
  }
  return done;
}

bool PayloadDecoder::add(Bytes payload) {
  if (examples) {
    if (!example_.parse(payload)) {
      refusal = {"malformed", 0, -1, {}};
      return false;
    }
    for (const Entry& entry : example_.entries()) bytes += entry.steps() * kArrayBytes;
  }
  payloads.add(payload);
  rows += 1;
  bytes += payload.size + kObjectBytes;
  return true;
}

void PayloadDecoder::expect(size_t count) {
  payloads.contents.reserve(payloads.contents.size() / rows * count);
}

void PayloadDecoder::clear() {
  payloads.truncate(0);
  rows = bytes = 0;
}

Extent::Extent(const std::vector<int64_t>& shape, size_t first_axis) {
  for (size_t axis = first_axis; axis < shape.size(); ++axis) {
    if (shape[axis] == kVaries) {
      varying += 1;
    } else {
      size *= shape[axis];
    }
  }
}

Column::Column(ColumnSpec column_spec)
    : spec(std::move(column_spec)), whole(spec.shape, 0), step(spec.shape, 1) {}

void Column::truncate(size_t rows, size_t values) {
  value_count = values;
  if (spec.kind == Kind::kBytes) {
    strings.truncate(values);
  } else {
    numbers.resize(values * width());
  }
  while (!defaulted.empty() && size_t(defaulted.back()) >= rows) defaulted.pop_back();
  if (ends.size() > rows) ends.resize(rows);
  for (; step_counts.size() > rows; step_counts.pop_back()) {
    step_sizes.resize(step_sizes.size() - std::max<int64_t>(step_counts.back(), 0));
  }
}

ColumnDecoder::ColumnDecoder(const std::vector<ColumnSpec>& specs) : matches_(specs.size()) {
  columns.reserve(specs.size());  // `by_name_` points into the columns, so they must not move
  for (const ColumnSpec& spec : specs) {
    const Column& column = columns.emplace_back(spec);
    by_name_[column.spec.name] = columns.size() - 1;
  }
}

bool ColumnDecoder::add(Bytes payload) {
  refusal.step = -1;
  accepted_ = false;
  if (!example_.parse(payload)) return refuse("malformed");
  if (!example_.same_layout()) match_entries();
  const size_t bytes_before = bytes;
  for (size_t index = 0; index < columns.size(); ++index) {
    Column& column = columns[index];
    Match& match = matches_[index];
    match.values_before = column.value_count;
    const bool from_list = match.list && (!match.feature || column.whole.varying > 1);
    if (!(from_list ? add_list(column, *match.list) : add_feature(column, match.feature))) {
      refusal.column = index;
      take_back(index);
      bytes = bytes_before;
      return false;
    }
    if (column.whole.varying) {
      column.ends.push_back(column.value_count);
      bytes += kArrayBytes;
    }
  }
  rows += 1;
  return accepted_ = true;
}

// A column at a time, with none of the checks that the last row has passed for its whole layout.
size_t ColumnDecoder::add_like_last(Payloads payloads) {
  if (!accepted_ || !example_.same_layout()) return 0;
  for (size_t index = 0; index < columns.size(); ++index) {
    if (!is_copied(index)) return 0;
  }
  payloads = payloads.head(example_.count_with_same_layout(payloads));
  size_t added_bytes = 0;
  for (size_t index = 0; payloads.count && index < columns.size(); ++index) {
    Column& column = columns[index];
    const size_t values = payloads.count * column.whole.size;
    uint8_t* numbers = column.numbers.extend(values * column.width());
    example_.copy_numbers(example_.feature(*matches_[index].feature), payloads, numbers);
    matches_[index].values_before = std::exchange(column.value_count, column.value_count + values);
    added_bytes += values * column.width();
    if (!first_misfit(column.spec, numbers, values).empty()) {
      take_back(index);
      return add_like_last(payloads.head(payloads.count / 2));
    }
  }
  rows += payloads.count;
  bytes += added_bytes;
  return payloads.count;
}

// Whether the last row's values were a fixed count of numbers, from a plain feature.
inline bool ColumnDecoder::is_copied(size_t index) const {
  const Column& column = columns[index];
  const Entry* entry = matches_[index].feature;
  return column.spec.kind != Kind::kBytes && !column.whole.varying && entry &&
         example_.feature(*entry).kind == column.spec.kind;
}

void ColumnDecoder::take_back(size_t last_column) {
  for (size_t i = 0; i <= last_column; ++i) columns[i].truncate(rows, matches_[i].values_before);
}

void ColumnDecoder::expect(size_t count) {
  for (Column& column : columns) {
    column.numbers.reserve(column.numbers.size() / rows * count);
    column.strings.contents.reserve(column.strings.contents.size() / rows * count);
  }
}

void ColumnDecoder::clear() {
  for (Column& column : columns) column.truncate(0, 0);
  rows = bytes = 0;
}

inline void ColumnDecoder::match_entries() {
  for (Match& match : matches_) match.feature = match.list = nullptr;
  const std::vector<Entry>& entries = example_.entries();
  if (guesses_.size() < entries.size()) guesses_.resize(entries.size());
  for (size_t index = 0; index < entries.size(); ++index) {
    const Entry& entry = entries[index];
    if (entry.is_list) match(prefixed_.assign(kListPrefix).append(entry.key), entry, index);
    match(entry.key, entry, index);
  }
}

// Most files keep their keys in one order, which saves the hashing.
inline void ColumnDecoder::match(std::string_view name, const Entry& entry, size_t guess) {
  size_t& index = guesses_[guess];
  if (index >= columns.size() || columns[index].spec.name != name) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) return;
    index = found->second;
  }
  (entry.is_list ? matches_[index].list : matches_[index].feature) = &entry;
}

inline bool ColumnDecoder::add_feature(Column& column, const Entry* entry) {
  if (column.step.varying) column.step_counts.push_back(column.whole.varying > 1 ? 0 : -1);
  if (entry && example_.feature(*entry).kind != Kind::kNone) {
    const Feature& feature = example_.feature(*entry);
    if (column.whole.varying > 1 && feature.count) return refuse("not a list");
    return add_values(column, feature, column.whole);
  }
  if (column.whole.varying) return true;
  if (column.spec.has_default) {
    add_filler(column);
    return true;
  }
  if (entry) return refuse("no kind");
  std::vector<std::string> keys;
  for (const Entry& present : example_.entries()) keys.emplace_back(present.key);
  return refuse("missing", std::move(keys));
}

bool ColumnDecoder::add_list(Column& column, const Entry& entry) {
  const std::vector<int64_t>& shape = column.spec.shape;
  if (shape.empty() || (shape[0] != kVaries && shape[0] != entry.steps())) {
    return refuse("steps", {std::to_string(entry.steps())});
  }
  if (column.step.varying) column.step_counts.push_back(0);
  for (uint32_t step = 0; step < entry.steps(); ++step) {
    const Feature& feature = example_.feature(entry, step);
    if (!add_values(column, feature, column.step)) {
      refusal.step = step;
      return false;
    }
    if (column.step.varying) {
      column.step_counts.back() += 1;
      column.step_sizes.push_back(feature.count);
      bytes += kArrayBytes;
    }
  }
  return true;
}

inline bool ColumnDecoder::add_values(Column& column, const Feature& feature,
                                      const Extent& extent) {
  const ColumnSpec& spec = column.spec;
  if (feature.kind != spec.kind && feature.kind != Kind::kNone) {
    return refuse("kind", {name_of(feature.kind)});
  }
  if (!extent.admits(feature.count)) return refuse("count", {std::to_string(feature.count)});
  column.value_count += feature.count;
  if (spec.kind == Kind::kBytes) {
    for (uint32_t index = feature.first_run; index != feature.end_run; ++index) {
      const Bytes value = example_.run(index);
      if (spec.is_text && !is_utf8(value)) return refuse("not text");
      column.strings.add(value);
      bytes += value.size + kObjectBytes;
    }
    return true;
  }
  uint8_t* numbers = column.numbers.extend(feature.count * column.width());
  example_.copy_numbers(feature, numbers);
  bytes += feature.count * column.width();
  std::string misfit = first_misfit(spec, numbers, feature.count);
  return misfit.empty() || refuse("range", {std::move(misfit)});
}

// Python writes the default over it, in the final dtype, which the stored kind may not reach.
void ColumnDecoder::add_filler(Column& column) {
  const size_t count = column.whole.size;
  column.defaulted.push_back(rows);
  column.value_count += count;
  bytes += count * column.width();
  if (column.spec.kind == Kind::kBytes) {
    column.strings.ends.resize(column.value_count, column.strings.contents.size());
  } else {
    std::memset(column.numbers.extend(count * column.width()), 0, count * column.width());
  }
}

bool ColumnDecoder::refuse(const char* reason, std::vector<std::string> found) {
  refusal.reason = reason;
  refusal.found = std::move(found);
  return false;
}

}  // namespace headrace
