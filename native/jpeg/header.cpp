#include "header.h"

namespace headrace::jpeg {
namespace {

enum Marker {
  kBaselineFrame = 0xC0,
  kCodes = 0xC4,
  kStartOfImage = 0xD8,
  kStartOfScan = 0xDA,
  kQuantizers = 0xDB,
  kRestartInterval = 0xDD,
  kJfif = 0xE0,
  kColourProfile = 0xE2,
  kAdobe = 0xEE,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

constexpr size_t kTables = 4;

size_t two_bytes(const uint8_t* at) { return at[0] << 8 | at[1]; }

bool starts_with(Bytes bytes, std::string_view name) { return bytes.chars().substr(0, name.size()) == name; }

class Segments {
 public:
  Header header{};

  bool read(int marker, Bytes body) {
    switch (marker) {
      case kBaselineFrame:
        return !header.channels && read_frame(body);
      case kCodes:
        return read_codes(body);
      case kQuantizers:
        return read_quantizers(body);
      case kStartOfScan:
        return header.channels && read_scan(body);
      case kRestartInterval:
        return body.size == 2 && !two_bytes(body.data);
      case kJfif:
        return body.size < 14 || !starts_with(body, "JFIF") || body.data[5] == 1;
      case kColourProfile:
        return !starts_with(body, {"ICC_PROFILE", 12}) || is_only_profile(body);
      case kAdobe:  // it may say that the channels are not YCbCr
        return body.size < 12 || !starts_with(body, "Adobe") || body.data[11] == 1;
      default:
        return marker == kComment || (marker > kJfif && marker <= kLastApplication);
    }
  }

 private:
  const uint8_t* quantizers_[kTables] = {};
  Bytes codes_[2][kTables];
  size_t quantizers_of_[3] = {};
  bool has_profile_ = false;

  // It is not applied, but the library refuses one whose parts do not fit together.
  bool is_only_profile(Bytes body) {
    return !std::exchange(has_profile_, true) && body.size > 14 && body.data[12] == 1 && body.data[13] == 1;
  }

  bool read_frame(Bytes body) {
    if (body.size < 9 || body.data[0] != 8) return false;
    header.height = two_bytes(body.data + 1);
    header.width = two_bytes(body.data + 3);
    header.channels = body.data[5];
    header.across = body.data[7] >> 4;
    header.down = body.data[7] & 15;
    if (body.size != 6 + 3 * header.channels || (header.channels != 1 && header.channels != 3)) return false;
    for (size_t i = 0; i < header.channels; ++i) {
      const uint8_t* component = body.data + 6 + 3 * i;
      const bool is_luma = i == 0 && header.channels == 3;
      const bool thins_chroma = component[1] == 0x21 || component[1] == 0x22;
      if (component[0] != i + 1 || !(component[1] == 0x11 || (is_luma && thins_chroma))) return false;
      if ((quantizers_of_[i] = component[2]) >= kTables) return false;
    }
    // libjpeg has another way to widen chroma of up to two samples, and a limit of its own.
    return header.height && header.width > 4 && std::max(header.height, header.width) <= 65500;
  }

  bool read_quantizers(Bytes body) {
    for (size_t at = 0; at < body.size; at += 65) {
      if (body.size - at < 65 || body.data[at] >= kTables) return false;
      quantizers_[body.data[at]] = body.data + at + 1;
    }
    return true;
  }

  bool read_codes(Bytes body) {
    for (const uint8_t* at = body.data; at != body.end();) {
      const size_t left = body.end() - at - 1, kind = *at >> 4, number = *at & 15;
      if (left < 16 || kind > 1 || number >= kTables) return false;
      size_t size = 16;
      for (size_t length = 1; length <= 16; ++length) size += at[length];
      if (size > std::min<size_t>(left, 16 + 256)) return false;
      codes_[kind][number] = {at + 1, size};
      at += 1 + size;
    }
    return true;
  }

  bool read_scan(Bytes body) {
    if (body.size != 4 + 2 * header.channels || body.data[0] != header.channels) return false;
    for (size_t i = 0; i < header.channels; ++i) {
      const size_t name = body.data[1 + 2 * i], dc = body.data[2 + 2 * i] >> 4, ac = body.data[2 + 2 * i] & 15;
      if (name != i + 1 || dc >= kTables || ac >= kTables) return false;
      const Component& component = header.components[i] = {quantizers_[quantizers_of_[i]], codes_[0][dc], codes_[1][ac]};
      if (!component.quantizers || !component.dc_codes.size || !component.ac_codes.size) return false;
    }
    const uint8_t* spectrum = body.end() - 3;
    return spectrum[0] == 0 && spectrum[1] == 63 && spectrum[2] == 0;
  }
};

}  // namespace

std::optional<Header> read_header(Bytes file) {
  if (file.size < 2 || file.data[0] != 0xFF || file.data[1] != kStartOfImage) return {};
  Segments segments;
  for (const uint8_t* at = file.data + 2; file.end() - at >= 4 && at[0] == 0xFF;) {
    const int marker = at[1];
    const size_t length = two_bytes(at + 2);
    if (length < 2 || length > size_t(file.end() - at - 2) || !segments.read(marker, {at + 4, length - 2})) break;
    at += 2 + length;
    if (marker == kStartOfScan) {
      segments.header.scan = {at, size_t(file.end() - at)};
      return segments.header;
    }
  }
  return {};
}

}  // namespace headrace::jpeg
