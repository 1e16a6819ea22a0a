"""Process mode: the same coordinator and workers, in processes that share memory.

    trainer --- launcher            starts, reaps and at the end kills the others
       |          |    \\
       +---- coordinator --- workers

Sockets carry small messages. Arrays are in one file of shared memory, and travel as addresses.

Each process allocates from its own region of that file (`native/engine/arena.h`), and whoever drops
a slot's last view returns it with an atomic push. Slots are reused, because fresh pages cost more
than a copy, and a native thread returns pages that have stayed free for a few seconds. Once a
worker has sent an array of some size, NumPy's allocator places further ones of that size in the
file. Those that nothing else refers to are then sent with no copy at all. Small arrays travel
stacked. The coordinator copies large windows into their slots on up to four threads.

Classes that went to the workers with the pipeline come back by a token. One that comes back by
value, as through `Shared`, must not overwrite the trainer's own methods (`support/pickling.py`).
"""
