// The segments of a JPEG file before its scan (ITU-T T.81, annex B).
#pragma once

#include <optional>

#include "../common/bytes.h"

namespace headrace::jpeg {

struct Component {
  const uint8_t* quantizers;  // 64, in zigzag order
  Bytes dc_codes, ac_codes;   // how many codes have each of the 16 lengths, then their symbols
};

struct Header {
  size_t width, height, channels;
  size_t across, down;  // luma samples for each of chroma
  Component components[3];
  Bytes scan;  // to the end of the file
};

// Nothing unless the file is of the common kind: baseline, one scan with no restart markers, and
// grey or YCbCr at 4:4:4, 4:2:2 or 4:2:0.
std::optional<Header> read_header(Bytes file);

}  // namespace headrace::jpeg
