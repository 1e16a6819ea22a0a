// A short cut for the common kind of JPEG file, on processors with AVX2.
//
// It gives exactly the pixels of libjpeg-turbo with its accurate transform and smooth chroma, or
// none: a file that is unusual or damaged in any way is left to that library, and to its errors.
#pragma once

#include <vector>

#include "header.h"
#include "kernels.h"

namespace headrace::jpeg {

// Those that this processor can run, the fastest first.
const std::vector<const Kernels*>& available_kernels();

// Writes the pixels, row by row, with the header's channels. False if it declines, maybe midway.
bool decode(const Header& header, const Kernels& kernels, uint8_t* pixels, bool blue_first);

}  // namespace headrace::jpeg
