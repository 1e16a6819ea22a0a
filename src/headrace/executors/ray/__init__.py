"""Ray mode: the same coordinator and workers, as actors of the cluster that the user has joined.

    trainer --- coordinator --- workers
    (on the trainer's node)     (on any node)

Actor calls carry small messages. Arrays are in Ray's object store, and travel as references.
The trainer owns the coordinator and that owns the workers, so Ray ends each with its owner.
"""
