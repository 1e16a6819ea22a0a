// Makes fuzzing inputs: well-formed by construction, so that mutations reach deep into the parser.
#pragma once

#include <random>
#include <string>

#include "../common/crc32c.h"
#include "decoders.h"

namespace headrace {

inline Bytes view(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

class Inputs {
 public:
  explicit Inputs(uint64_t seed) : random_(seed) {}

  size_t below(size_t limit) { return random_() % limit; }
  bool one_in(size_t count) { return below(count) == 0; }

  std::string noise(size_t size) {
    std::string bytes(size, 0);
    for (char& byte : bytes) byte = char(random_());
    return bytes;
  }

  std::string payload() {
    std::string message = field(1, map(false)) + oddity();
    if (one_in(2)) message += field(2, map(true));
    return one_in(3) ? mutated(message) : message;
  }

  // As long as `payload`, so that the parser tries the layout that it knows.
  std::string lookalike(std::string payload) {
    if (!payload.empty()) payload[below(payload.size())] ^= char(1 << below(8));
    return payload;
  }

  std::string file() {
    std::string bytes;
    for (size_t count = below(8); count; --count) {
      const std::string body =
          one_in(200) ? noise(below(300'000)) : one_in(30) ? file() : payload();
      const uint64_t length = one_in(30) ? random_() >> below(64) : body.size();
      bytes += with_checksum(raw(length)) + with_checksum(body);
    }
    return one_in(4) ? bytes : mutated(bytes);
  }

  std::string even_file() {
    const std::string body = payload();
    std::string bytes;
    for (size_t count = below(40); count; --count) {
      bytes += with_checksum(raw(uint64_t(body.size()))) + with_checksum(one_in(3) ? lookalike(body) : body);
    }
    return one_in(2) ? bytes : lookalike(bytes);
  }

  std::vector<ColumnSpec> specs() {
    const std::vector<int64_t> shapes[] = {{},   {0},     {1},     {2},      {1, 2},
                                           {-1}, {-1, 2}, {2, -1}, {-1, -1}, {-1, 1, -1}};
    std::vector<ColumnSpec> specs;
    for (const char* name : {"a", "b", "c", "feature_lists/a"}) {
      if (one_in(2)) continue;
      ColumnSpec spec{name, one_in(8) ? Kind(1 + below(3)) : kind_of(name), shapes[below(10)]};
      spec.has_default = !one_in(4);
      spec.is_text = spec.kind == Kind::kBytes && one_in(2);
      spec.is_half = spec.kind == Kind::kFloat && one_in(2);
      if (spec.kind == Kind::kInt && one_in(2)) spec.least = 0, spec.most = INT32_MAX;
      specs.push_back(spec);
    }
    return specs;
  }

 private:
  template <typename T>
  static std::string raw(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }

  static std::string with_checksum(const std::string& bytes) {
    return bytes + raw(masked_crc32c(view(bytes)));
  }

  static std::string varint(uint64_t value) {
    std::string bytes;
    for (; value > 0x7F; value >>= 7) bytes += char(value | 0x80);
    return bytes + char(value);
  }

  static std::string field(int number, const std::string& body) {
    return varint(number << 3 | 2) + varint(body.size()) + body;
  }

  static Kind kind_of(std::string_view name) { return Kind(1 + name.back() % 3); }

  std::string oddity() {
    switch (below(120)) {
      case 0:
        return field(1 + below(5), noise(below(4)));
      case 1:
        return varint((1 + below(5)) << 3) + varint(random_());
      case 2: {
        const size_t depth = below(150);
        return std::string(depth, 0x23) + std::string(depth, 0x24);
      }
      default:
        return {};
    }
  }

  std::string feature(Kind kind) {
    if (one_in(8)) return {};
    std::string packed, unpacked;
    for (size_t count = one_in(20) ? below(40) : below(3); count; --count) {
      if (kind == Kind::kBytes) {
        unpacked += field(1, one_in(3) ? noise(below(5)) : "caf\xC3\xA9 \xF0\x9F\x8C\x8A");
      } else {
        const std::string value = kind == Kind::kFloat ? noise(4) : varint(random_() >> below(64));
        packed += value;
        unpacked += (kind == Kind::kFloat ? '\x0D' : '\x08') + value;
      }
    }
    const std::string values = kind == Kind::kBytes || one_in(4) ? unpacked : field(1, packed);
    const std::string message = oddity() + field(int(kind), values + oddity());
    return one_in(10) ? feature(Kind(1 + below(3))) + message : message;
  }

  std::string map(bool of_lists) {
    std::string entries;
    for (size_t count = below(5); count; --count) {
      const std::string key(1, char('a' + below(4)));
      std::string value = of_lists ? "" : feature(kind_of(key));
      for (size_t steps = of_lists ? below(4) : 0; steps; --steps) {
        value += field(1, feature(kind_of(key))) + oddity();
      }
      entries += field(1, field(1, key) + field(2, value) + oddity()) + oddity();
    }
    return entries;
  }

  std::string mutated(std::string bytes) {
    for (size_t count = 1 + below(3); count && !bytes.empty(); --count) {
      const size_t at = below(bytes.size());
      switch (below(7)) {
        case 0:
          bytes.resize(at);
          break;
        case 1:
          bytes.erase(at, below(20));
          break;
        case 2:
          bytes.insert(at, bytes.substr(below(bytes.size()), below(40)));
          break;
        case 3:
          bytes.replace(at, below(16), below(16), one_in(2) ? '\xFF' : '\0');
          break;
        case 4:
          bytes[at] = char(random_());
          break;
        default:
          bytes[at] ^= char(1 << below(8));
      }
    }
    return bytes;
  }

  std::mt19937_64 random_;
};

}  // namespace headrace
