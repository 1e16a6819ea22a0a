// Where one worker's time goes, by stage.
//
// Each thread is in one stage at a time, and is charged when it changes. That happens once a block,
// so an exact clock is cheap. Stages that take each row through together are timed as one, and the
// ticks of the coarse clock, which is read for each row anyway, tell how to divide that time.
#pragma once

#include <sys/resource.h>
#include <time.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace headrace {

inline double seconds_on(clockid_t clock) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

class Meter {
public:
    static constexpr int kIdle = -1;
    enum Column { kElements, kSeconds, kBlocked, kTicks, kFused, kImages, kVideo, kScaling, kColumns };

    // Returns the stage that this thread was in.
    int enter(int stage) {
        const double now = seconds_on(CLOCK_MONOTONIC), spent = now - thread_.since;
        const int before = thread_.meter == this ? thread_.stage : kIdle;
        add(before, kSeconds, spent);
        collect_pixel_work(before);
        if (spent > kWorthASystemCall) {
            const double off_core = now - seconds_on(CLOCK_THREAD_CPUTIME_ID);
            const double away = std::clamp(off_core - thread_.off_core, 0.0, spent);
            if (away > spent / 4 && has_slept()) add(before, kBlocked, away);
            thread_.off_core = off_core;
        }
        thread_.meter = this, thread_.stage = stage, thread_.since = now;
        return before;
    }

    void add(int stage, Column column, double amount) {
        if (stage == kIdle) return;
        if (size_t(stage) >= rows.size()) rows.resize(stage + 1, {});
        rows[stage][column] += amount;
    }

    // Work on pixels knows no meter. Its thread keeps the seconds until a meter collects them. Where
    // such work is nested, only the outermost counts.
    static void begin_pixel_work() {
        if (!thread_.pixel_depth++) thread_.pixels_since = seconds_on(CLOCK_MONOTONIC);
    }

    static void end_pixel_work(Column kind) {
        if (!--thread_.pixel_depth) thread_.pixel_seconds[kind - kImages] += seconds_on(CLOCK_MONOTONIC) - thread_.pixels_since;
    }

    void collect_pixel_work(int stage) {
        for (int kind = kImages; kind < kColumns; ++kind) {
            if (double& seconds = thread_.pixel_seconds[kind - kImages]) add(stage, Column(kind), std::exchange(seconds, 0));
        }
    }

    std::vector<std::array<double, kColumns>> rows;

private:
    static constexpr double kWorthASystemCall = 1e-3;

    // A thread that only waited for a core has not.
    static bool has_slept() {
#ifdef RUSAGE_THREAD
        rusage usage;
        getrusage(RUSAGE_THREAD, &usage);
        return std::exchange(thread_.sleeps, usage.ru_nvcsw) != usage.ru_nvcsw;
#else
        return true;
#endif
    }

    struct Thread {
        const Meter* meter;
        int stage;
        double since, off_core;
        long sleeps;
        int pixel_depth;
        double pixels_since, pixel_seconds[kColumns - kImages];
    };
    static inline thread_local Thread thread_ = {};
};

}  // namespace headrace
