#include "arena.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <ctime>
#include <set>
#include <system_error>
#include <thread>

// Wheels are built with headers from before Linux 5.14. A kernel that old refuses it, which is harmless.
#if defined(__linux__) && !defined(MADV_POPULATE_WRITE)
#define MADV_POPULATE_WRITE 23
#endif

namespace headrace {

struct alignas(64) Arena::Header {
    std::atomic<uint32_t> holders;
    uint64_t bytes;
    uint64_t next_return;
};

struct Arena::Control {
    std::atomic<uint64_t> resident_bytes, budget;
    std::atomic<uint64_t> returns[kMostRegions];
};

namespace {

constexpr uint64_t kAlwaysKept = 4 << 20;
constexpr uint64_t kMostCopiedForFork = 256 << 20;

// Pages go back once they were free for a whole period. Faulting them in again takes a small part of one.
constexpr std::chrono::milliseconds kSweepPause{250};
constexpr int kSweepsPerPeriod = 8;

// A process that has computed for less than this in a period is at rest.
constexpr std::clock_t kRestingTicks = CLOCKS_PER_SEC / 200;

// Never destroyed: arrays may be freed after static destructors have run.
std::mutex& registry_mutex = *new std::mutex;
std::set<Arena*>& registry = *new std::set<Arena*>;

[[noreturn]] void fail(int code, const char* what) {
    throw std::system_error(code, std::generic_category(), what);
}

char* map(int descriptor, uint64_t offset, uint64_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
    if (start == MAP_FAILED) fail(errno, "cannot map shared memory");
#ifdef MADV_DONTDUMP
    madvise(start, bytes, MADV_DONTDUMP);  // a core dump would fill in every hole
#endif
    return static_cast<char*>(start);
}

uint64_t whole_pages(uint64_t bytes) {
    static const uint64_t page = sysconf(_SC_PAGESIZE);
    return (bytes + page - 1) / page * page;
}

// The lowest fit, which keeps the memory in use compact and so in the processor's cache.
uint64_t take(std::map<uint64_t, uint64_t>& extents, uint64_t bytes) {
    for (auto extent = extents.begin(); extent != extents.end(); ++extent) {
        const auto [address, size] = *extent;
        if (size < bytes) continue;
        extent = extents.erase(extent);
        if (size > bytes) extents.emplace_hint(extent, address + bytes, size - bytes);
        return address;
    }
    return 0;
}

}  // namespace

Arena::Arena(int descriptor, uint64_t region, uint64_t budget, int region_bits, bool portable)
    : descriptor_(descriptor), region_(region), region_bits_(region_bits),
      region_mask_((uint64_t{1} << region_bits) - 1), portable_(portable) {
    struct stat status;
    if (fstat(descriptor, &status) < 0) fail(errno, "cannot open shared memory");
    file_size_ = status.st_size;
    if (region >= std::min(kMostRegions, file_size_ >> region_bits)) {
        fail(ENOSPC, "a loader has started too many processes");
    }
    if (const int code = region ? 0 : reserve(0, sizeof(Control))) fail(code, "cannot allocate shared memory");
    control_ = reinterpret_cast<Control*>(map(descriptor, 0, sizeof(Control)));
    if (!region) set_budget(budget);
    for (int bits = kFirstChunk; region && bits < region_bits_; ++bits) {
        cold_[(region << region_bits_) + (uint64_t{1} << bits)] = uint64_t{1} << bits;
    }
    static const int registered = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    (void)registered;
    static std::once_flag sweeping;
    if (region) std::call_once(sweeping, start_sweeping);
    std::lock_guard lock(registry_mutex);
    registry.insert(this);
}

Arena::~Arena() {
    {
        std::lock_guard lock(registry_mutex);
        registry.erase(this);
    }
    for (const auto& [start, pointer] : chunks_) munmap(pointer, chunk_size(start));
    munmap(control_, sizeof(Control));
}

// Chunks are mapped apart, so extents never merge across their borders.
void Arena::give(Extents& extents, uint64_t address, uint64_t bytes) const {
    auto next = extents.lower_bound(address);
    if (next != extents.end() && next->first == address + bytes && chunk_start(next->first) != next->first) {
        bytes += next->second;
        next = extents.erase(next);
    }
    if (next != extents.begin() && chunk_start(address) != address) {
        auto previous = std::prev(next);
        if (previous->first + previous->second == address) {
            previous->second += bytes;
            return;
        }
    }
    extents.emplace_hint(next, address, bytes);
}

// Gives 0 or the error. Pages that only a mapping has touched would fail as a bus error.
int Arena::reserve(uint64_t address, uint64_t bytes) const {
#ifdef __linux__
    while (!portable_) {
        if (fallocate(descriptor_, 0, address, bytes) == 0) return 0;
        if (errno == EOPNOTSUPP) break;
        if (errno != EINTR) return errno;
    }
#endif
    static char zeros[1 << 18];
    for (uint64_t done = 0; done < bytes;) {
        const ssize_t written = pwrite(descriptor_, zeros, std::min<uint64_t>(sizeof zeros, bytes - done), address + done);
        if (written < 0 && errno != EINTR) return errno;
        done += std::max<ssize_t>(written, 0);
    }
    return 0;
}

char* Arena::locate(uint64_t address) {
    const uint64_t start = chunk_start(address);
    auto chunk = chunks_.find(start);
    if (chunk == chunks_.end()) {
        if (retired_) fail(EBADF, "the loader's shared memory is closed");
        chunk = chunks_.emplace(start, map(descriptor_, start, chunk_size(start))).first;
        if (address >> region_bits_ == region_) own_chunks_[chunk_bits(start)] = chunk->second;
    }
    return chunk->second + (address - start);
}

Arena::Header* Arena::header(uint64_t address) { return reinterpret_cast<Header*>(locate(address)); }

char* Arena::data(uint64_t address) {
    std::lock_guard lock(mutex_);
    return locate(address) + sizeof(Header);
}

uint64_t Arena::capacity(uint64_t address) {
    std::lock_guard lock(mutex_);
    return header(address)->bytes - sizeof(Header);
}

uint64_t Arena::find(const void* pointer) const noexcept {
    const auto place = reinterpret_cast<uintptr_t>(pointer) - sizeof(Header);
    if (place % 4096) return 0;
    for (int bits = kFirstChunk; bits < region_bits_; ++bits) {
        const auto start = reinterpret_cast<uintptr_t>(own_chunks_[bits].load());
        const uint64_t size = uint64_t{1} << bits;
        if (start && place - start < size) return (region_ << region_bits_) + size + (place - start);
    }
    return 0;
}

uint64_t Arena::allocate(uint64_t bytes) {
    bytes = whole_pages(bytes + sizeof(Header));
    std::lock_guard lock(mutex_);
    collect_returns();
    uint64_t address = take(warm_, bytes);
    if (address) {
        warm_bytes_ -= bytes;
        if (control_->resident_bytes > control_->budget) trim(2 * bytes + kAlwaysKept);
    } else {
        if (control_->resident_bytes + bytes > control_->budget) trim(kAlwaysKept);
        address = take(cold_, bytes);
        if (!address) fail(ENOMEM, "cannot allocate shared memory");
        int code = reserve(address, bytes);
        if (code && warm_bytes_) {
            trim(0);
            code = reserve(address, bytes);
        }
        if (code) {
            discard(address, bytes);
            give(cold_, address, bytes);
            fail(code, "cannot allocate shared memory");
        }
#ifdef MADV_POPULATE_WRITE
        madvise(locate(address), bytes, MADV_POPULATE_WRITE);  // one call, not a fault a page
#endif
        control_->resident_bytes += bytes;
    }
    unneeded_bytes_ = std::min(unneeded_bytes_, warm_bytes_);
    Header* slot = header(address);
    slot->holders = 1;
    slot->bytes = bytes;
    ++in_use_[address];
    return address;
}

void Arena::collect_returns() {
    for (uint64_t address = control_->returns[region_].exchange(0); address;) {
        const Header* slot = header(address);
        give(warm_, address, slot->bytes);
        warm_bytes_ += slot->bytes;
        address = slot->next_return;
    }
}

void Arena::trim(uint64_t keep) {
    while (warm_bytes_ > keep) {
        const auto [start, size] = *warm_.rbegin();
        const uint64_t bytes = std::min(size, whole_pages(warm_bytes_ - keep)), address = start + size - bytes;
        if (bytes == size) {
            warm_.erase(start);
        } else {
            warm_[start] -= bytes;
        }
        discard(address, bytes);
        give(cold_, address, bytes);
        warm_bytes_ -= bytes;
        control_->resident_bytes -= bytes;
    }
}

void Arena::set_budget(uint64_t bytes) { control_->budget = bytes; }

void Arena::sweep(bool ends_period) {
    std::lock_guard lock(mutex_);
    if (!region_ || retired_ || forked_) return;
    collect_returns();
    const uint64_t resident = control_->resident_bytes, budget = control_->budget;
    const uint64_t excess = std::max(resident - std::min(resident, budget), ends_period ? unneeded_bytes_ : 0);
    trim(std::max(kAlwaysKept, warm_bytes_ - std::min(warm_bytes_, excess)));
    unneeded_bytes_ = ends_period ? warm_bytes_ : std::min(unneeded_bytes_, warm_bytes_);
}

// An idle producer never allocates, so it needs a thread to give pages back. This one never takes
// the GIL, and is born with all signals blocked, which leaves them to Python's threads.
void Arena::start_sweeping() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([] {
        for (bool rested = true;;) {
            const std::clock_t before = std::clock();
            for (int sweeps = 1; sweeps <= kSweepsPerPeriod; ++sweeps) {
                std::this_thread::sleep_for(kSweepPause);
                std::lock_guard lock(registry_mutex);
                for (Arena* arena : registry) arena->sweep(sweeps == kSweepsPerPeriod);
            }
            const bool rests = std::clock() - before < kRestingTicks;
            if (const auto act = on_rest.load(); act && rests && !rested) act();
            rested = rests;
        }
    }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Arena::discard([[maybe_unused]] uint64_t address, [[maybe_unused]] uint64_t bytes) noexcept {
#ifdef __linux__
    if (retired_) {
        madvise(locate(address), bytes, MADV_REMOVE);
    } else {
        fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, address, bytes);
    }
#elif defined(F_PUNCHHOLE)
    fpunchhole_t hole = {0, 0, static_cast<off_t>(address), static_cast<off_t>(bytes)};
    if (!retired_) fcntl(descriptor_, F_PUNCHHOLE, &hole);  // later the descriptor is closed
#endif
}

void Arena::adopt(uint64_t address) {
    std::lock_guard lock(mutex_);
    locate(address);
    ++in_use_[address];
}

void Arena::retain(uint64_t address) {
    std::lock_guard lock(mutex_);
    ++header(address)->holders;
}

void Arena::release(uint64_t address) noexcept {
    if (forked_) return;  // the holds are the parent's
    std::lock_guard lock(mutex_);
    const auto use = in_use_.find(address);
    const bool last_here = --use->second == 0;
    if (last_here) in_use_.erase(use);
    Header* slot = header(address);
    if (retired_) {
        if (last_here) discard(address, slot->bytes);
    } else if (--slot->holders == 0) {
        auto& returns = control_->returns[address >> region_bits_];
        slot->next_return = returns.load();
        while (!returns.compare_exchange_weak(slot->next_return, address)) {}
    }
}

void Arena::retire() {
    std::lock_guard lock(mutex_);
    if (retired_ || forked_) return;
    Extents kept;
    for (const auto& [address, uses] : in_use_) kept[address] = header(address)->bytes;
    kept[file_size_] = 0;
    uint64_t from = uint64_t{1} << region_bits_;
    for (const auto& [address, bytes] : kept) {
        if (address > from) discard(from, address - from);
        from = address + bytes;
    }
    retired_ = true;
}

// A forked child expects arrays of its own, but these pages are shared and will be reused. So it
// gets a copy of what is in use. Where that would be too much, the slots are never reused instead.
void Arena::before_fork() {
    registry_mutex.lock();
    for (Arena* arena : registry) {
        arena->mutex_.lock();
        if (arena->forked_) continue;
        uint64_t total = 0;
        for (const auto& [address, uses] : arena->in_use_) total += arena->header(address)->bytes;
        if (total <= kMostCopiedForFork) arena->copy_for_child_.reserve(total);
        for (auto& [address, uses] : arena->in_use_) {
            Header* slot = arena->header(address);
            if (total <= kMostCopiedForFork) {
                const char* start = reinterpret_cast<char*>(slot);
                arena->copy_for_child_.insert(arena->copy_for_child_.end(), start, start + slot->bytes);
            } else {
                ++uses;
                ++slot->holders;
            }
        }
    }
}

void Arena::after_fork_in_parent() {
    for (Arena* arena : registry) {
        arena->copy_for_child_ = std::vector<char>();
        arena->mutex_.unlock();
    }
    registry_mutex.unlock();
}

void Arena::after_fork_in_child() {
    for (Arena* arena : registry) {
        arena->forked_ = true;
        if (arena->copy_for_child_.empty()) continue;
        const char* saved = arena->copy_for_child_.data();
        for (const auto& [address, uses] : arena->in_use_) {
            const uint64_t bytes = reinterpret_cast<const Header*>(saved)->bytes;
            void* start = mmap(arena->locate(address), bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
            if (start != MAP_FAILED) std::memcpy(start, saved, bytes);
            saved += bytes;
        }
    }
    after_fork_in_parent();
}

}  // namespace headrace
