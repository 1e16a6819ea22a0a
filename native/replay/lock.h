// A lock among threads and processes, which the system lifts when its holder dies.
#pragma once

#include <fcntl.h>
#include <pthread.h>

#include <cerrno>
#include <mutex>
#include <system_error>

namespace headrace::replay {

#ifdef __linux__

class Lock {
 public:
  Lock(pthread_mutex_t* shared, int) : mutex_(shared) {}

  // Only the process that makes the memory calls this.
  void initialise() {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex_, &kind);
    pthread_mutexattr_destroy(&kind);
  }

  bool acquire(bool wait) {
    int error = wait ? pthread_mutex_lock(mutex_) : pthread_mutex_trylock(mutex_);
    if (error == EOWNERDEAD) error = pthread_mutex_consistent(mutex_);
    if (error && error != EBUSY) throw std::system_error(error, std::generic_category());
    return !error;
  }

  void release() { pthread_mutex_unlock(mutex_); }

 private:
  pthread_mutex_t* mutex_;
};

#else

// Other systems have no robust mutex. A lock on the file keeps out processes, but not threads.
class Lock {
 public:
  Lock(pthread_mutex_t*, int file) : file_(file) {}

  void initialise() {}

  bool acquire(bool wait) {
    std::unique_lock<std::mutex> held(threads_, std::defer_lock);
    if (wait) held.lock();
    if (!wait && !held.try_lock()) return false;
    while (set(wait ? F_SETLKW : F_SETLK, F_WRLCK) < 0) {
      if (!wait) return false;
      if (errno != EINTR) throw std::system_error(errno, std::generic_category());
    }
    held.release();
    return true;
  }

  void release() {
    set(F_SETLK, F_UNLCK);
    threads_.unlock();
  }

 private:
  int set(int command, short type) {
    struct flock whole {};
    whole.l_type = type;
    return fcntl(file_, command, &whole);
  }

  int file_;
  std::mutex threads_;
};

#endif

}  // namespace headrace::replay
