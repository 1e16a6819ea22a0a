// A short cut for the common kind of JPEG file, on processors with AVX2.
//
// It gives exactly the pixels of libjpeg-turbo with its accurate transform and smooth chroma, or
// none: a file that is unusual or damaged in any way is left to that library, and to its errors.
// The common kind is baseline, with no restart markers, and grey or YCbCr at 4:4:4, 4:2:2 or 4:2:0.
//
// Its speed comes from Huffman tables that are kept between images and give two coefficients a
// look-up, from filling flat blocks with no transform, and from kernels for AVX2 and AVX-512. Another
// family of processors needs its own Kernels (kernels.h) and unstuff (scan.h).
// tests/formats/test_jpeg.py holds each set that the machine can run against the library.
#pragma once

#include <vector>

#include "header.h"
#include "kernels.h"

namespace headrace::jpeg {

// Those that this processor can run, the fastest first.
const std::vector<const Kernels*>& available_kernels();

// Part of an image, in pixels.
struct Box {
  size_t top, left, height, width;
};

// Writes the pixels of `box`, which is inside the image, row by row and with the header's channels.
// False if it declines, maybe midway.
//
// Blocks outside the box are not transformed. They are still read, to the last, since damage within
// the box often shows only in that the scan does not end where it should.
bool decode(const Header& header, const Kernels& kernels, Box box, uint8_t* pixels, bool blue_first);

}  // namespace headrace::jpeg
