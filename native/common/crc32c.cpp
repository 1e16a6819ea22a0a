#include "crc32c.h"

#include <array>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace headrace {
namespace {

constexpr uint32_t kPolynomial = 0x82F63B78;
constexpr uint32_t kMaskDelta = 0xA282EAD8;

constexpr uint32_t after_zero_bit(uint32_t crc) { return crc >> 1 ^ (crc & 1 ? kPolynomial : 0); }

constexpr uint32_t before_zero_bit(uint32_t crc) {
  return crc >> 31 ? (crc ^ kPolynomial) << 1 | 1 : crc << 1;
}

// What a run of zero bytes does to the state. That is linear, so four look-ups stand for it.
class Zeros {
 public:
  explicit Zeros(size_t count) {
    for (int bit = 0; bit < 32; ++bit) {
      uint32_t crc = 1u << bit;
      for (size_t i = 0; i < 8 * count; ++i) crc = after_zero_bit(crc);
      auto& table = tables_[bit / 8];
      const int high = 1 << bit % 8;
      for (int low = 0; low < high; ++low) table[high + low] = crc ^ table[low];
    }
  }

  uint32_t operator()(uint32_t crc) const {
    return tables_[0][crc & 0xFF] ^ tables_[1][crc >> 8 & 0xFF] ^ tables_[2][crc >> 16 & 0xFF] ^
           tables_[3][crc >> 24];
  }

 private:
  std::array<std::array<uint32_t, 256>, 4> tables_{};
};

const Zeros kOneZero(1), kFourZeros(4), kEightZeros(8);

uint32_t portable(Bytes bytes) {
  uint32_t crc = ~0u;
  const uint8_t* at = bytes.data;
  for (; bytes.end() - at >= 8; at += 8) {
    crc = kEightZeros(crc ^ load<uint32_t>(at)) ^ kFourZeros(load<uint32_t>(at + 4));
  }
  for (; at != bytes.end(); ++at) crc = kOneZero(crc ^ *at);
  return ~crc;
}

void portable_three(Payloads payloads, uint32_t* into) {
  for (size_t i = 0; i < 3; ++i) into[i] = portable(payloads[i]);
}

#if defined(__x86_64__)

#define CRC_TARGET __attribute__((target("sse4.2")))
constexpr const char* kHardwareName = "sse4.2";
CRC_TARGET inline uint64_t add_word(uint64_t crc, uint64_t x) { return _mm_crc32_u64(crc, x); }
CRC_TARGET inline uint32_t add_byte(uint32_t crc, uint8_t x) { return _mm_crc32_u8(crc, x); }

bool has_hardware() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("sse4.2");
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))

#if defined(__clang__)
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif
constexpr const char* kHardwareName = "armv8";
CRC_TARGET inline uint64_t add_word(uint64_t crc, uint64_t x) { return CRC_WORD(crc, x); }
CRC_TARGET inline uint32_t add_byte(uint32_t crc, uint8_t x) { return CRC_BYTE(crc, x); }

bool has_hardware() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
  return true;
#endif
}

#endif

#ifdef CRC_TARGET

constexpr size_t kLongStripe = 1024, kShortStripe = 64;
const Zeros kLongZeros(kLongStripe), kShortZeros(kShortStripe);

// The instruction takes three cycles but can start in each, so three stripes run side by side.
template <size_t kStripe>
CRC_TARGET inline uint64_t add_stripes(uint64_t crc, const uint8_t*& at, const uint8_t* end,
                                       const Zeros& skip_stripe) {
  for (; size_t(end - at) >= 3 * kStripe; at += 3 * kStripe) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < kStripe; i += 8) {
      crc = add_word(crc, load<uint64_t>(at + i));
      second = add_word(second, load<uint64_t>(at + kStripe + i));
      third = add_word(third, load<uint64_t>(at + 2 * kStripe + i));
    }
    crc = skip_stripe(skip_stripe(crc) ^ second) ^ third;
  }
  return crc;
}

CRC_TARGET uint32_t hardware(Bytes bytes) {
  const uint8_t *at = bytes.data, *end = bytes.end();
  uint64_t crc = ~0u;
  crc = add_stripes<kLongStripe>(crc, at, end, kLongZeros);
  crc = add_stripes<kShortStripe>(crc, at, end, kShortZeros);
  for (; end - at >= 8; at += 8) crc = add_word(crc, load<uint64_t>(at));
  for (; at != end; ++at) crc = add_byte(crc, *at);
  return ~uint32_t(crc);
}

// Short payloads side by side need none of the look-ups that join the stripes of one.
CRC_TARGET void hardware_three(Payloads payloads, uint32_t* into) {
  const uint8_t *a = payloads[0].data, *b = payloads[1].data, *c = payloads[2].data;
  uint64_t x = ~0u, y = ~0u, z = ~0u;
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + 8 <= payloads.size; i += 8) {
    x = add_word(x, load<uint64_t>(a + i));
    y = add_word(y, load<uint64_t>(b + i));
    z = add_word(z, load<uint64_t>(c + i));
  }
  for (; i < payloads.size; ++i) x = add_byte(x, a[i]), y = add_byte(y, b[i]), z = add_byte(z, c[i]);
  into[0] = ~uint32_t(x), into[1] = ~uint32_t(y), into[2] = ~uint32_t(z);
}

#endif

const std::vector<Crc32c> kImplementations = [] {
  std::vector<Crc32c> found;
#ifdef CRC_TARGET
  if (has_hardware()) found.push_back({kHardwareName, hardware, hardware_three});
#endif
  found.push_back({"portable", portable, portable_three});
  return found;
}();

const Crc32c kFastest = kImplementations.front();

uint32_t masked(uint32_t crc) { return (crc >> 15 | crc << 17) + kMaskDelta; }

}  // namespace

const std::vector<Crc32c>& crc32c_implementations() { return kImplementations; }

uint32_t masked_crc32c(Bytes bytes) { return masked(kFastest.compute(bytes)); }

size_t count_sound(Payloads payloads) {
  const auto stored = [&](size_t index) { return load<uint32_t>(payloads[index].end()); };
  size_t done = 0;
  while (done + 3 <= payloads.count) {
    uint32_t crcs[3];
    kFastest.compute_three(payloads.from(done), crcs);
    for (const uint32_t crc : crcs) {
      if (masked(crc) != stored(done)) return done;
      ++done;
    }
  }
  while (done < payloads.count && masked_crc32c(payloads[done]) == stored(done)) ++done;
  return done;
}

uint32_t length_with_checksum(uint32_t checksum) {
  const uint32_t rotated = checksum - kMaskDelta;
  uint32_t crc = ~(rotated << 15 | rotated >> 17);
  for (int bit = 0; bit < 64; ++bit) crc = before_zero_bit(crc);
  return ~crc;
}

}  // namespace headrace
