// Usage: jpeg SECONDS SEED FILE... Damages the files at random. All kernels have to agree on each.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <string>

#include "decode.h"

using namespace headrace;

namespace {

using Data = std::vector<uint8_t>;

constexpr size_t kMostPixels = 1 << 20;

Data damaged(Data file, std::mt19937_64& random) {
  for (size_t count = random() % 4; count && !file.empty(); --count) {
    const auto at = file.begin() + random() % file.size();
    const size_t some = std::min<size_t>(random() % 40, file.end() - at);
    switch (random() % 8) {
      case 0:
        file.erase(at, file.end());
        if (random() % 2) file.insert(file.end(), {0xFF, 0xD9});
        break;
      case 1:
        file.erase(at, at + some);
        break;
      case 2:
        std::fill_n(at, some, random() % 2 ? 0 : 0xFE);
        break;
      case 3:
        *at = random();
        break;
      default:
        *at ^= 1 << random() % 8;
    }
  }
  return Data(file.begin(), file.end());  // with no slack, so that ASan sees any read past the end
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) return std::fprintf(stderr, "usage: %s SECONDS SEED FILE...\n", arguments[0]), 2;
  std::vector<Data> seeds;
  for (int i = 3; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    seeds.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::seconds(std::stoi(arguments[1]));
  std::mt19937_64 random(std::stoull(arguments[2]));
  size_t rounds = 0, decoded = 0;
  for (; Clock::now() < deadline; ++rounds) {
    const Data file = damaged(seeds[random() % seeds.size()], random);
    const auto header = jpeg::read_header({file.data(), file.size()});
    if (!header || header->width * header->height > kMostPixels) continue;
    jpeg::Box box{0, 0, header->height, header->width};
    if (random() % 2) {
      box.top = random() % box.height, box.left = random() % box.width;
      box.height = 1 + random() % (box.height - box.top), box.width = 1 + random() % (box.width - box.left);
    }
    std::vector<Data> results;
    for (const jpeg::Kernels* kernels : jpeg::available_kernels()) {
      Data& pixels = results.emplace_back(box.width * box.height * header->channels, results.size());
      if (!jpeg::decode(*header, *kernels, box, pixels.data(), rounds % 2)) pixels.clear();
      if (pixels != results.front()) return std::fprintf(stderr, "%s differs in round %zu\n", kernels->name, rounds), 1;
    }
    decoded += !results.empty() && !results.front().empty();
  }
  std::printf("No findings in %zu files, of which %zu were decoded by %zu sets of kernels.\n", rounds, decoded,
              jpeg::available_kernels().size());
}
