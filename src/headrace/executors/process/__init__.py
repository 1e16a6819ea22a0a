"""Process mode: the same coordinator and workers, in processes that share memory.

    trainer --- launcher            starts, reaps and at the end kills the others
       |          |    \\
       +---- coordinator --- workers

Sockets carry small messages. Arrays are in one file of shared memory, and travel as addresses.
"""
