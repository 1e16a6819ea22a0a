// Usage: records SECONDS SEED. The same seed makes the same inputs, so it reproduces a finding.
#include <chrono>
#include <cstdio>
#include <memory>
#include <stdexcept>

#include "inputs.h"
#include "locations.h"
#include "reading.h"

using namespace headrace;

namespace {

void check(bool holds, int line, const char* condition) {
  if (holds) return;
  std::fprintf(stderr, "fuzz.cpp:%d: expected %s\n", line, condition);
  std::abort();
}

#define CHECK(condition) check(condition, __LINE__, #condition)

struct Tally {
  size_t rounds = 0, parsed = 0, malformed = 0, shortcuts = 0, rows = 0;
  size_t good_frames = 0, bad_frames = 0;
} tally;

// A copy with no slack behind it, so that ASan sees any read past the end.
class Exact {
 public:
  explicit Exact(const std::string& text) : size_(text.size()), data_(new uint8_t[size_]) {
    std::copy(text.begin(), text.end(), data_.get());
  }
  Bytes bytes() const { return {data_.get(), size_}; }

 private:
  size_t size_;
  std::unique_ptr<uint8_t[]> data_;
};

// Gives short reads. As a stream, it also insists on being read in order.
class MemorySource final : public Source {
 public:
  MemorySource(const std::string& bytes, Inputs& inputs, bool is_stream)
      : bytes_(bytes), inputs_(inputs), is_stream_(is_stream) {}

  size_t read(uint64_t offset, uint8_t* into, size_t count) override {
    CHECK(count > 0 && offset <= bytes_.size() && (!is_stream_ || offset == next_));
    if (inputs_.one_in(2)) count = 1 + inputs_.below(count);
    count = bytes_.copy(reinterpret_cast<char*>(into), count, offset);
    next_ = offset + count;
    return count;
  }

 private:
  const std::string& bytes_;
  Inputs& inputs_;
  bool is_stream_;
  uint64_t next_ = 0;
};

void check_checksums(Inputs& inputs) {
  const Exact data(inputs.noise(inputs.below(inputs.one_in(20) ? 8000 : 500)));
  const uint32_t expected = crc32c_implementations().back().compute(data.bytes());
  for (const Crc32c& crc : crc32c_implementations()) {
    CHECK(crc.compute(data.bytes()) == expected);
    CHECK(crc.compute(view("123456789")) == 0xE3069283);
    const Payloads thirds{data.bytes().data, data.bytes().size / 3, data.bytes().size / 3, 3};
    uint32_t three[3];
    crc.compute_three(thirds, three);
    for (size_t i = 0; i < 3; ++i) CHECK(three[i] == crc.compute(thirds[i]));
  }
  const uint64_t length = inputs.below(size_t(1) << 32);
  const Bytes stored{reinterpret_cast<const uint8_t*>(&length), sizeof length};
  CHECK(length_with_checksum(masked_crc32c(stored)) == length);
}

std::vector<std::string> contents(const Example& example, Bytes payload) {
  std::vector<std::string> found;
  for (const Entry& entry : example.entries()) {
    found.emplace_back(entry.key);
    for (uint32_t step = 0; step < entry.steps(); ++step) {
      const Feature& feature = example.feature(entry, step);
      found.push_back({char(entry.is_list), char(feature.kind)});
      for (uint32_t run = feature.first_run; run != feature.end_run; ++run) {
        CHECK(example.run(run).data >= payload.data && example.run(run).end() <= payload.end());
        found.emplace_back(example.run(run).chars());
      }
      if (feature.kind == Kind::kBytes) {
        CHECK(feature.count == feature.end_run - feature.first_run);
      } else {
        const size_t size = feature.count * (feature.kind == Kind::kFloat ? 4 : 8);
        const auto numbers = std::make_unique<uint8_t[]>(size);
        example.copy_numbers(feature, numbers.get());
        found.emplace_back(Bytes{numbers.get(), size}.chars());
      }
    }
  }
  return found;
}

// Python cuts arrays by these numbers, so a refused payload must leave no trace in them.
void check_columns(const ColumnDecoder& decoder) {
  for (const Column& column : decoder.columns) {
    const size_t held = column.strings.ends.size() + column.numbers.size() / column.width();
    CHECK(held == column.value_count);
    CHECK(column.defaulted.empty() || size_t(column.defaulted.back()) < decoder.rows);
    if (!column.whole.varying) {
      CHECK(held == decoder.rows * column.whole.size);
      continue;
    }
    CHECK(column.ends.size() == decoder.rows);
    CHECK(held == size_t(decoder.rows ? column.ends.back() : 0));
    CHECK(column.step_counts.size() == (column.step.varying ? decoder.rows : 0));
    size_t step = 0;
    for (size_t row = 0; row < column.step_counts.size(); ++row) {
      if (column.step_counts[row] < 0) continue;
      int64_t end = row ? column.ends[row - 1] : 0;
      for (int64_t i = 0; i < column.step_counts[row]; ++i) end += column.step_sizes[step++];
      CHECK(end == column.ends[row]);
    }
    CHECK(step == column.step_sizes.size());
  }
}

void check_parsing(Inputs& inputs) {
  Example example;
  ColumnDecoder decoder(inputs.specs());
  std::string original;
  for (int i = 0; i < 12; ++i) {
    if (i == 0 || inputs.one_in(3)) original = inputs.payload();
    const Exact payload(inputs.one_in(2) ? original : inputs.lookalike(original));
    const bool parses = example.parse(payload.bytes());
    Example fresh;
    CHECK(parses == fresh.parse(payload.bytes()));
    CHECK(!parses || contents(example, payload.bytes()) == contents(fresh, payload.bytes()));
    tally.shortcuts += example.same_layout();
    (parses ? tally.parsed : tally.malformed) += 1;
    const bool added = decoder.add(payload.bytes());
    CHECK(parses || !added);
    tally.rows += added;
    check_columns(decoder);
    if (inputs.one_in(8)) decoder.clear();
  }
}

// Records of one length are checked and decoded together, which must not show.
void check_runs(Inputs& inputs) {
  const std::vector<ColumnSpec> specs = inputs.specs();
  const std::string file = inputs.even_file();
  MemorySource source(file, inputs, false);
  Framer singly(source, file.size(), 0, kMaxRecordBytes), together(source, file.size(), 0, kMaxRecordBytes);
  ColumnDecoder expected(specs), decoder(specs);
  for (Frame frame = {Status::kGood, 0}; frame.status != Status::kEnd;) {
    do frame = singly.next(file.size());
    while (frame.status == Status::kGood && expected.add(frame.payload));
    const Frame last = *read_block(together, decoder, file.size(), SIZE_MAX, SIZE_MAX);
    CHECK(last.status == frame.status && last.offset == frame.offset);
    CHECK(decoder.rows == expected.rows && decoder.bytes == expected.bytes);
    check_columns(decoder);
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    const Buffer &got = decoder.columns[i].numbers, &wanted = expected.columns[i].numbers;
    CHECK(std::equal(got.data(), got.data() + got.size(), wanted.data(), wanted.data() + wanted.size()));
  }
}

// A table leads to the values that parsing finds. A damaged one may lead anywhere, within bounds.
void check_locations(Inputs& inputs) {
  const std::string text = inputs.payload();
  const Exact payload(text);
  Example example;
  if (!example.parse(payload.bytes()) || example.entries().empty()) return;
  const Entry& entry = example.entries().back();
  if (entry.is_list || !example.feature(entry).count) return;
  const Feature& feature = example.feature(entry);
  const Locator locator({std::string(entry.key)}, {uint32_t(1 + inputs.below(4))});
  std::vector<uint32_t> table = *locator.table_of(payload.bytes());
  const bool damaged = inputs.one_in(4);
  if (damaged) table[inputs.below(table.size())] = inputs.below(text.size() / 2 + 1);
  const size_t width = feature.kind == Kind::kBytes ? 1 : 1 + inputs.below(feature.count);
  std::vector<int64_t> rows(1 + inputs.below(6));
  for (int64_t& row : rows) row = inputs.below(feature.count / width);

  struct Forgiving final : Source {
    const std::string& bytes;
    explicit Forgiving(const std::string& bytes) : bytes(bytes) {}
    size_t read(uint64_t offset, uint8_t* into, size_t count) override {
      return offset < bytes.size() ? bytes.copy(reinterpret_cast<char*>(into), count, offset) : 0;
    }
  } source(text);
  try {
    const Values values(source, 0, table.data(), table.size(), 0);
    if (feature.kind == Kind::kBytes) {
      std::vector<std::vector<uint8_t>> got;
      std::vector<uint8_t*> places;
      for (const int64_t row : rows) places.push_back(got.emplace_back(values.string_size(row)).data());
      const Outcome outcome = values.read_strings(rows.data(), rows.size(), places.data());
      for (size_t i = 0; i < rows.size() && !damaged; ++i) {
        const Bytes wanted = example.run(feature.first_run + rows[i]);
        CHECK(outcome == Outcome::kRead);
        CHECK(std::equal(got[i].begin(), got[i].end(), wanted.data, wanted.end()));
      }
      return;
    }
    const bool is_float = feature.kind == Kind::kFloat;
    const NumberType type{is_float, size_t(is_float ? 4 : 8), INT64_MIN, INT64_MAX};
    const size_t size = width * type.size;
    std::vector<uint8_t> all(feature.count * type.size), got(rows.size() * size);
    example.copy_numbers(feature, all.data());
    int64_t culprit;
    const Outcome outcome = values.read_rows(rows.data(), rows.size(), width, type, got.data(), culprit);
    for (size_t i = 0; i < rows.size() && !damaged; ++i) {
      CHECK(outcome == Outcome::kRead && !std::memcmp(&got[i * size], &all[rows[i] * size], size));
    }
  } catch (const std::out_of_range&) {
    CHECK(damaged);
  }
}

// Scanning, reading, streaming and random access all have to find the same frames.
void check_framing(Inputs& inputs) {
  const std::string file = inputs.file();
  MemorySource source(file, inputs, false), stream(file, inputs, true);
  Framer scanner(source, file.size(), 0, kMaxRecordBytes);
  const std::vector<int64_t> bounds = scan(scanner, SIZE_MAX);
  CHECK(size_t(bounds.back()) == file.size());

  Framer streamer(stream, kUnknownSize, 0, kMaxRecordBytes);
  size_t good = 0, good_at_start = 0;
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    Framer jumper(source, file.size(), bounds[i], kMaxRecordBytes);
    const Frame jumped = jumper.next(bounds[i + 1]), streamed = streamer.next(kUnknownSize);
    CHECK(jumped.status == streamed.status && int64_t(streamed.offset) == bounds[i]);
    CHECK(jumped.payload.chars() == streamed.payload.chars());
    CHECK(bounds[i] < bounds[i + 1] && int64_t(jumper.position()) == bounds[i + 1]);

    const int64_t span[] = {bounds[i], bounds[i + 1] - bounds[i], 0};
    const auto record = std::make_unique<uint8_t[]>(span[1]);
    CHECK(read_spans(source, span, 1, record.get(), span[1]));
    const bool is_good = jumped.status == Status::kGood;
    CHECK(unframe({record.get(), size_t(span[1])}).has_value() == is_good);
    (is_good ? tally.good_frames : tally.bad_frames) += 1;
    good += is_good;
    good_at_start += is_good && good_at_start == i;
  }
  CHECK(streamer.next(kUnknownSize).status == Status::kEnd);

  PayloadDecoder decoder(false);
  decode_records(Exact(file).bytes(), bounds.data(), bounds.size() - 1, decoder, SIZE_MAX);
  CHECK(decoder.rows == good_at_start);

  Framer reader(source, file.size(), 0, kMaxRecordBytes);
  std::optional<Frame> last;
  do {
    decoder.clear();
    last = read_block(reader, decoder, file.size(), 1 + inputs.below(5), inputs.below(1000));
    good -= decoder.rows;
  } while (!last || last->status != Status::kEnd);
  CHECK(good == 0);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return std::fprintf(stderr, "usage: %s SECONDS SEED\n", arguments[0]), 2;
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::seconds(std::stoi(arguments[1]));
  Inputs inputs(std::stoull(arguments[2]));
  for (; Clock::now() < deadline; ++tally.rounds) {
    check_checksums(inputs);
    check_parsing(inputs);
    check_runs(inputs);
    check_locations(inputs);
    check_framing(inputs);
  }
  std::printf("No findings in %zu rounds, with %s checksums.\n", tally.rounds,
              crc32c_implementations().front().name);
  std::printf("Payloads: %zu parsed (%zu by a known layout), %zu malformed, %zu became rows.\n",
              tally.parsed, tally.shortcuts, tally.malformed, tally.rows);
  std::printf("Frames: %zu good, %zu bad.\n", tally.good_frames, tally.bad_frames);
}
