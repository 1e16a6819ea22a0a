"""Decides which work is done, where and when, within the buffer's bounds.

`planning/` cuts a pipeline into segments. The `Scheduler` then runs a plan as a state machine: it
takes events and gives commands. It starts no thread, takes no lock and does no I/O, and its clock
is passed in, so tests can run it against hundreds of simulated workers.
"""
