"""What the loader, the scheduler and the workers agree on, in every mode.

It has the messages between them, the `Codec` that packs blocks, and the `Executor` that a loader
runs on.
"""
