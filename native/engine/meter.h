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
    enum Column { kElements, kSeconds, kBlocked, kTicks, kFused, kColumns };

    // Returns the stage that this thread was in.
    int enter(int stage) {
        const double now = seconds_on(CLOCK_MONOTONIC), spent = now - thread_.since;
        const int before = thread_.meter == this ? thread_.stage : kIdle;
        add(before, kSeconds, spent);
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
    };
    static inline thread_local Thread thread_ = {};
};

}  // namespace headrace
