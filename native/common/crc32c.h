// CRC-32C (Castagnoli), with the processor's instruction where it has one.
#pragma once

#include <vector>

#include "bytes.h"

namespace headrace {

struct Crc32c {
  const char* name;
  uint32_t (*compute)(Bytes);
  void (*compute_three)(Payloads, uint32_t* into);
};

// The implementations that this processor can run, the fastest first.
const std::vector<Crc32c>& crc32c_implementations();

// The checksum as TFRecord stores it.
uint32_t masked_crc32c(Bytes bytes);

// How many of the first `payloads` match the checksum that is stored behind each.
size_t count_sound(Payloads payloads);

// The one length below 2^32 whose 8 bytes have this masked checksum.
uint32_t length_with_checksum(uint32_t checksum);

}  // namespace headrace
