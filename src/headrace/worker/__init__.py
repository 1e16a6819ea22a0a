"""A worker: it runs the tasks that the scheduler sends it, and measures each stage."""
