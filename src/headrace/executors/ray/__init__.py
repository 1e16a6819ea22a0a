"""Ray mode: the same coordinator and workers, as actors of the cluster that the user has joined.

    trainer --- coordinator --- workers
    (on the trainer's node)     (on any node)

Actor calls carry small messages. Arrays are in Ray's object store, and travel as references.
The trainer owns the coordinator and that owns the workers, so Ray ends each with its owner.

- Messages to an actor are calls, which Ray keeps in order.
- A worker's messages are a streaming call. What it yields belongs to the coordinator, so blocks
  outlive their worker, and a death comes after the last message.
- Deliveries are replies to one call that the trainer keeps open.
- A block's arrays are one object in the store, or inside the message up to 64 kB. The coordinator
  starts its transfer at once, and whoever opens it copies it.
- The plan and caches are objects in the store. Each `Shared.set` is sent on to every actor.

A message costs milliseconds, so the scheduler gets a `Tuning` with longer tasks. A dead actor and a
lost object are both a `Lost`.
"""
