"""The coordinator: the threads, the lock and the timers around the scheduler, in every mode."""
