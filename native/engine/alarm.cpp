// An alarm that can be put off without its waiter taking the GIL.
//
// A thread that wants the GIL is woken each time that user code lets go of it, which may be thousands
// of times a second, and mostly finds it taken again. Each time, it interrupts another core.
#include "python.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

constexpr Clock::time_point kNever = Clock::time_point::max();

// Waking this late means that the process stood still, as a throttled container does. The thread that
// would have put the alarm off then gets this long to do so.
constexpr std::chrono::milliseconds kPause(20);

// One thread waits, and any may set it.
class Alarm {
  public:
    void set(double seconds, bool only_sooner) {
        const auto due = Clock::now() + std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds));
        Lock lock(mutex_);
        if (due < due_) changed_.notify_one();
        due_ = only_sooner ? std::min(due, due_) : due;
    }

    void wait() {
        Lock lock(mutex_);
        wait_until_due(lock);
        due_ = kNever;
    }

    void wait_for_input(int descriptor) {
        pollfd input{descriptor, POLLIN, 0};
        // What had come may have been read meanwhile, so a wait is followed by another look.
        while (poll(&input, 1, -1) > 0 && input.revents == POLLIN) {
            Lock lock(mutex_);
            if (!wait_until_due(lock)) return;
        }
    }

  private:
    bool wait_until_due(Lock& lock) {
        bool waited = false, paused = false;
        for (; Clock::now() < due_; waited = true) {
            const Clock::time_point due = due_;
            if (due == kNever) {
                changed_.wait(lock);
                continue;
            }
            changed_.wait_until(lock, due);
            if (!paused && due == due_ && Clock::now() - due > kPause) {
                paused = true;
                due_ = Clock::now() + kPause;
            }
        }
        return waited;
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    Clock::time_point due_ = kNever;
};

}  // namespace

void bind_alarm(nb::module_& module) {
    nb::class_<Alarm>(module, "Alarm")
        .def(nb::init<>())
        .def("set", &Alarm::set, nb::arg("seconds"), nb::arg("only_sooner") = false)
        .def("wait", &Alarm::wait, WithoutGil())
        .def("wait_for_input", &Alarm::wait_for_input, WithoutGil());
}

}  // namespace headrace
