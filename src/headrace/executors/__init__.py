"""The ways to run a plan: inline, on threads, in processes, or on Ray.

All but the first put a `Coordinator` between the loader and the workers. It brings the scheduler
its events and carries out its commands. Executors differ only in where that coordinator and the
workers run, and in how messages and blocks travel between them.
"""
