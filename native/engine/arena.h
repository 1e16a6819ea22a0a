// The shared memory of one loader.
//
// All of it is one sparse, nameless file that every process of the loader has open. Each producing
// process allocates slots from a region of its own, so allocating takes no lock between processes,
// and a slot's address is its offset in the file. A region is made of chunks that double in size and
// are mapped on first use, so a process has one descriptor and a few mappings however much it holds.
//
// A slot counts its holders. Whoever lets go last, in whichever process, pushes it on its region's
// list of returns, with no system call; the producer collects the list when it next allocates.
// Freed slots stay backed by pages, because faulting in fresh ones costs more than copying into them.
// A thread of each producer gives back those that it has not needed for a few seconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace headrace {

class Arena {
public:
    static constexpr int kMostRegionBits = 40;
    static constexpr uint64_t kMostRegions = 2048;

    // Region 0 holds the bookkeeping; the process that only reads passes 0, and comes first. The descriptor
    // stays the caller's. Free pages go back to the system while the file holds more than `budget` bytes.
    // `portable` reserves pages as systems without fallocate must.
    Arena(int descriptor, uint64_t region, uint64_t budget, int region_bits, bool portable);
    ~Arena();
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;

    // A new slot with one holder, in use here. Its pages are reserved now, so that a shortage is an
    // exception rather than a bus error later.
    uint64_t allocate(uint64_t bytes);
    // Starts to use a slot whose hold another process has passed on.
    void adopt(uint64_t address);
    // Ends a use here, and its hold.
    void release(uint64_t address) noexcept;
    // Adds a hold, to be passed on.
    void retain(uint64_t address);

    char* data(uint64_t address);
    uint64_t capacity(uint64_t address);
    // The slot of this process's region whose data starts at `pointer`, or 0.
    uint64_t find(const void* pointer) const noexcept;
    bool forked() const { return forked_; }

    // Replaces the budget, for all processes. Those that are idle follow it too.
    void set_budget(uint64_t bytes);

    // For the last process: frees all but the slots in use here, which free themselves later.
    void retire();

    // Is called on the sweeping thread whenever this process has come to rest.
    static inline std::atomic<void (*)()> on_rest = nullptr;

private:
    struct Header;
    struct Control;
    using Extents = std::map<uint64_t, uint64_t>;
    static constexpr int kFirstChunk = 26;

    uint64_t chunk_size(uint64_t address) const { return uint64_t{1} << chunk_bits(address); }
    int chunk_bits(uint64_t address) const { return 63 - __builtin_clzll(address & region_mask_); }
    uint64_t chunk_start(uint64_t address) const { return (address & ~region_mask_) + chunk_size(address); }
    void give(Extents& extents, uint64_t address, uint64_t bytes) const;
    int reserve(uint64_t address, uint64_t bytes) const;
    char* locate(uint64_t address);
    Header* header(uint64_t address);
    void collect_returns();
    void trim(uint64_t keep);
    void sweep(bool ends_period);
    void discard(uint64_t address, uint64_t bytes) noexcept;

    static void start_sweeping();
    static void before_fork();
    static void after_fork_in_parent();
    static void after_fork_in_child();

    const int descriptor_;
    const uint64_t region_;
    const int region_bits_;
    const uint64_t region_mask_;
    [[maybe_unused]] const bool portable_;  // only Linux has another way
    uint64_t file_size_;
    Control* control_;
    std::mutex mutex_;
    std::unordered_map<uint64_t, char*> chunks_;
    std::atomic<char*> own_chunks_[kMostRegionBits] = {};
    Extents warm_, cold_;
    uint64_t warm_bytes_ = 0;
    uint64_t unneeded_bytes_ = 0;  // the fewest warm bytes that there were in this period
    std::unordered_map<uint64_t, uint32_t> in_use_;
    std::vector<char> copy_for_child_;
    bool retired_ = false, forked_ = false;
};

}  // namespace headrace
