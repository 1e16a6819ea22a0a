#include "decode.h"

#ifdef __x86_64__

#include <memory>

#include "scan.h"

namespace headrace::jpeg {
namespace {

// One component's samples, for the last two rows of units. A unit is what the scan holds together:
// a block of each kind of chroma, and the blocks of luma that these cover.
struct Plane {
  uint8_t* samples;
  size_t stride;
  size_t across, down;  // blocks in a unit
  Block quantizers;
  const Tables* tables;
  int16_t level = 0;

  uint8_t* row(size_t y) const { return samples + (y & (16 * down - 1)) * stride; }
};

// Each thread keeps the tables of its last image.
bool find_tables(const Header& header, Plane* planes) {
  thread_local std::unique_ptr<Tables> kept[3];
  for (size_t i = 0; i < header.channels; ++i) {
    const Component &own = header.components[i], &before = header.components[i ? i - 1 : 0];
    if (i && own.dc_codes.data == before.dc_codes.data && own.ac_codes.data == before.ac_codes.data) {
      planes[i].tables = planes[i - 1].tables;
      continue;
    }
    if (!kept[i]) kept[i] = std::make_unique<Tables>();
    if (!kept[i]->set(own.dc_codes, own.ac_codes)) return false;
    planes[i].tables = kept[i].get();
  }
  return true;
}

class Decoder {
 public:
  Decoder(const Header& header, const Kernels& kernels, Box box, uint8_t* pixels, bool blue_first)
      : header_(header), kernels_(kernels), box_(box), pixels_(pixels), blue_first_(blue_first) {
    const size_t stride = (header.width / kPixelsAtOnce + 3) * kPixelsAtOnce;  // with a margin at each end
    samples_.resize(header.channels * 32 * stride + 2 * kPixelsAtOnce);
    uint8_t* first = samples_.data() + kPixelsAtOnce + -uintptr_t(samples_.data()) % kPixelsAtOnce;
    for (size_t i = 0; i < header.channels; ++i) {
      Plane& plane = planes_[i];
      plane.samples = first + i * 32 * stride;
      plane.stride = stride;
      plane.across = i ? 1 : header.across;
      plane.down = i ? 1 : header.down;
      for (size_t k = 0; k < 64; ++k) plane.quantizers.values[kPlaces[k]] = header.components[i].quantizers[k];
    }
  }

  bool decode() {
    Buffer scan;
    const size_t size = unstuff(header_.scan, scan), unit_height = 8 * header_.down;
    if (!size || !find_tables(header_, planes_)) return false;
    ScanReader reader(scan.data());
    for (size_t row = 0, done = 0; done < header_.height; ++row) {
      if (!read_units(reader, scan.data() + size, row)) return false;
      if (header_.across == 2) repeat_chroma_at_ends(row);
      // The last row of pixels may have to wait for the row of chroma below it.
      const size_t bottom = (row + 1) * unit_height;
      const size_t ready = bottom < header_.height ? bottom - (header_.down - 1) : header_.height;
      write_rows(std::max(std::exchange(done, ready), box_.top), std::min(ready, box_.top + box_.height));
    }
    return reader.end() == scan.data() + size;
  }

 private:
  static constexpr size_t kMostParts = 6;
  // A pixel's colour is blended from chroma that may lie in a unit up to this many pixels away.
  static constexpr size_t kChromaReach = 2;

  const Header& header_;
  const Kernels& kernels_;
  const Box box_;
  uint8_t* pixels_;
  bool blue_first_;
  Buffer samples_;
  Plane planes_[3];
  Part parts_[kMostParts] = {};
  Block unused_;

  // Where one block of each unit goes.
  struct Target {
    Plane* plane;
    uint8_t* to;
  };

  // Aims at the first unit of a row, and gives the end of the targets.
  Target* start_row(size_t row, Target* target) {
    for (Plane* plane = planes_; plane != planes_ + header_.channels; ++plane) {
      for (size_t y = 0; y < plane->down; ++y) {
        for (size_t x = 0; x < plane->across; ++x) *target++ = {plane, plane->row(8 * (row * plane->down + y)) + 8 * x};
      }
    }
    return target;
  }

  // Whether pixels `first` to `first + count`, along one axis, need the unit of `size` at `start`.
  static bool is_needed(size_t start, size_t size, size_t first, size_t count) {
    return start + size + kChromaReach > first && start < first + count + kChromaReach;
  }

  INLINE_AVX2 bool skip_unit(ScanReader& reader, Target* target, const Target* last) {
    for (; target != last; ++target) {
      Plane& plane = *target->plane;
      target->to += 8 * plane.across;
      if (reader.read(*plane.tables, plane.level, unused_) == ScanReader::Found::kDamage) return false;
    }
    return true;
  }

  WITH_AVX2 bool read_units(ScanReader& reader, const uint8_t* end, size_t row) {
    Target targets[kMostParts];
    const Target* last = start_row(row, targets);
    const size_t y = row * 8 * header_.down;
    const bool is_row_needed = is_needed(y, 8 * header_.down, box_.top, box_.height);
    uintptr_t ahead = uintptr_t(pixels_) + (y - box_.top) * box_.width * header_.channels;
    for (size_t x = 0; x < header_.width; x += 8 * header_.across) {
      if (!is_row_needed || !is_needed(x, 8 * header_.across, box_.left, box_.width)) {
        if (!skip_unit(reader, targets, last) || reader.end() > end) return false;
        continue;
      }
      Part* part = parts_;
      for (Target* target = targets; target != last; ++target) {
        // The pixels seldom go to memory that is in the cache.
        for (int line = 0; line < 2; ++line, ahead += 64) __builtin_prefetch(reinterpret_cast<void*>(ahead), 1, 2);
        Plane& plane = *target->plane;
        uint8_t* to = std::exchange(target->to, target->to + 8 * plane.across);
        const auto found = reader.read(*plane.tables, plane.level, part->block);
        if (found == ScanReader::Found::kDetail) {
          part->quantizers = &plane.quantizers, part->to = to, part->stride = plane.stride;
          ++part;
        } else if (found == ScanReader::Found::kDamage || !fill_flat(plane, to)) {
          return false;
        }
      }
      if (reader.end() > end || !kernels_.transform(parts_, part)) return false;
    }
    return true;
  }

  // What the transform would make of a block with only its DC coefficient.
  static bool fill_flat(const Plane& plane, uint8_t* to) {
    const int coefficient = plane.level * plane.quantizers.values[0];
    const uint64_t samples = std::clamp(((coefficient + 4) >> 3) + 128, 0, 255) * uint64_t{0x0101010101010101};
    for (size_t y = 0, stride = plane.stride; y < 8; ++y) std::memcpy(to + y * stride, &samples, 8);
    return std::abs(coefficient) <= kMostMagnitude;
  }

  void repeat_chroma_at_ends(size_t row) const {
    const size_t last = (header_.width - 1) / 2;
    for (size_t y = 8 * row; y < 8 * (row + 1); ++y) {
      for (uint8_t* samples : {planes_[1].row(y), planes_[2].row(y)}) samples[-1] = samples[0], samples[last + 1] = samples[last];
    }
  }

  // Those of row `y` from pixel `x` on, which is the first that its sample of chroma covers.
  Samples samples_of(size_t y, size_t x) const {
    size_t near = y, far = y;
    if (header_.down == 2) {
      near = y / 2;
      far = y % 2 ? std::min(near + 1, (header_.height - 1) / 2) : near - (near > 0);
    }
    const size_t at = x >> (header_.across - 1);
    return {planes_[0].row(y) + x, {planes_[1].row(near) + at, planes_[1].row(far) + at}, {planes_[2].row(near) + at, planes_[2].row(far) + at}};
  }

  uint8_t* pixel(size_t y, size_t x) const { return pixels_ + ((y - box_.top) * box_.width + x - box_.left) * header_.channels; }

  void write_rows(size_t y, size_t end) const {
    const size_t start = box_.left + box_.left % header_.across, right = box_.left + box_.width;
    const size_t whole = (right - start) / kPixelsAtOnce * kPixelsAtOnce;
    const bool has_twins = header_.down == 2 && kernels_.colour_twins;
    const auto finish_row = [&](size_t row) {
      write_few(row, box_.left, start - box_.left);
      write_few(row, start + whole, right - start - whole);
    };
    for (; y < end; ++y) {
      if (header_.channels == 1) {
        std::memcpy(pixel(y, box_.left), planes_[0].row(y) + box_.left, box_.width);
        continue;
      }
      if (has_twins && y % 2 && y + 1 < end) {
        kernels_.colour_twins(samples_of(y, start), planes_[0].row(y + 1) + start, whole, pixel(y, start), 3 * box_.width, blue_first_);
        finish_row(y++);
      } else {
        colourer()(samples_of(y, start), 0, whole, pixel(y, start), blue_first_);
      }
      finish_row(y);
    }
  }

  Colourer colourer() const { return kernels_.colourers[header_.across + header_.down - 2]; }

  // For fewer pixels than a kernel makes at once.
  void write_few(size_t y, size_t x, size_t count) const {
    if (!count) return;
    uint8_t made[3 * kPixelsAtOnce];
    const size_t before = x & (header_.across - 1);
    colourer()(samples_of(y, x - before), 0, kPixelsAtOnce, made, blue_first_);
    std::memcpy(pixel(y, x), made + 3 * before, 3 * count);
  }
};

std::vector<const Kernels*> find_kernels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return {};
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vbmi") || !__builtin_cpu_supports("avx512vnni")) return {&kAvx2};
  return {&kAvx512, &kAvx2};
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const auto* kernels = new auto(find_kernels());  // never freed, as daemon threads may decode to the last
  return *kernels;
}

bool decode(const Header& header, const Kernels& kernels, Box box, uint8_t* pixels, bool blue_first) {
  return Decoder(header, kernels, box, pixels, blue_first).decode();
}

}  // namespace headrace::jpeg

#else

namespace headrace::jpeg {

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> none;
  return none;
}

bool decode(const Header&, const Kernels&, Box, uint8_t*, bool) { return false; }

}  // namespace headrace::jpeg

#endif
