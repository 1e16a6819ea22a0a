// A ring of steps in a file that several processes map. Nothing here knows Python.
//
// Steps have rising ids, and the ring holds those from `oldest` to `added`. A step's *slot* is its
// id modulo the capacity, and its *place* is its id less `oldest`. The chunks of several streams
// alternate, so each step has links to its neighbours in its episode.
//
// All changes are made under one lock. A process may die at any instruction, so a change sets
// `is_changing` first, and whoever then finds that set repairs the ring.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "lock.h"
#include "sum_tree.h"

namespace headrace::replay {

constexpr uint32_t kMostSteps = 0x7fffffff;
constexpr uint32_t kMostStreams = 1 << 16;
constexpr size_t kMostDescription = 1 << 20;
constexpr double kMostWeight = 1e290;  // A full ring of these still has a finite sum.
constexpr int64_t kNone = -1;

// Distances in ids, or one of these marks. Saved rings hold them, so they never change.
struct Links {
  static constexpr uint32_t kFirst = 0;             // back: the episode starts here
  static constexpr uint32_t kOpen = 0;              // ahead: the next step has not come yet
  static constexpr uint32_t kCutOff = 0xfffffffe;   // ahead: it never will
  static constexpr uint32_t kLast = 0xffffffff;     // ahead: the episode ends here

  uint32_t back, ahead;

  bool has_next() const { return ahead != kOpen && ahead < kCutOff; }
};

// A stream's unfinished episode. It has none if `length` is 0.
struct Stream {
  int64_t length, newest;
};

struct Counters {
  int64_t oldest, added;
  uint64_t draws;
  uint32_t streams;  // one more than the highest number that was used
  double highest;    // of all weights so far
};

struct Header : Counters {
  pthread_mutex_t mutex;
  bool is_changing;
  size_t description_size;
  struct {
    int64_t added;  // It equals the ring's own only while an add is under way.
    uint32_t number;
    Stream stream;
  } before;
};

// The columns of a step lie side by side in its row, so that small ones share a cache line.
struct Field {
  size_t offset, bytes;
};

struct Chunk {
  size_t length;
  std::vector<const char*> columns;
  const char *is_first, *is_last;  // Either may be null.
};

class Ring {
 public:
  Ring(int file, uint32_t capacity, bool has_weights, bool is_new);
  Ring(const Ring&) = delete;
  ~Ring();

  // A ring maps its rows once some process has defined them.
  void map_rows(std::vector<Field> fields);

  bool lock(bool wait);
  void unlock() { lock_.release(); }

  // All that follows needs the lock, except for reading rows. A row that was read without it is
  // whole if its step is still held afterwards.

  void define(const std::string& description, size_t row_bytes);
  std::string description() const { return {description_, header->description_size}; }

  // The length of an episode that would not fit, in which case nothing is added; or else 0.
  int64_t add(const Chunk& chunk, uint32_t stream);
  void set_weights(const int64_t* ids, const double* weights, size_t count);
  void cut_off(Stream& stream);

  void write(int file) const;
  // Whether what the file holds at `offset` is a sound ring.
  bool read(int file, int64_t offset, const Counters& counters);

  // The ids of the whole episodes, end to end, and their lengths.
  void finished(std::vector<int64_t>& ids, std::vector<int64_t>& lengths) const;

  uint32_t held() const { return uint32_t(header->added - header->oldest); }
  uint32_t slot_of(int64_t id) const { return uint32_t(id % capacity); }
  uint32_t after(uint32_t slot, uint32_t distance) const {
    return slot + distance - (slot + distance >= capacity ? capacity : 0);
  }
  char* row(uint32_t slot) const { return rows_ + slot * row_bytes; }

  const uint32_t capacity;
  const bool has_weights;
  Header* header;
  Stream* streams;
  // For each stream, the step whose predecessor was overwritten last. It may be gone itself.
  int64_t* orphans;
  // For each stream, who added to it last. It is not saved.
  uint64_t* writers;
  Links* links;
  SumTree tree;
  std::vector<Field> fields;
  size_t row_bytes = 0;

 private:
  // The compiler keeps the writes on either side apart, so a death between them shows.
  static void in_order() { std::atomic_signal_fence(std::memory_order_seq_cst); }
  void set_changing(bool is_changing) {
    in_order();
    header->is_changing = is_changing;
    in_order();
  }

  void add_part(const Chunk& chunk, size_t start, uint32_t count, uint32_t number);
  void evict_before(int64_t id);
  void repair();
  void derive();
  bool is_sound() const;
  template <class Visit>
  void each_section(Visit visit) const;

  const int file_;
  size_t control_bytes_ = 0;
  char* control_;
  char* rows_ = nullptr;
  char* description_;
  uint16_t* stream_of_;
  Lock lock_;
};

}  // namespace headrace::replay
