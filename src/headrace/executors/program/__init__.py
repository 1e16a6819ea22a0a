"""Carries the user's program to workers that are fresh interpreters, at the start of each epoch.

    trainer:  pipeline --> Sender --> Manifest, and blobs in memory files
    worker:   Manifest --> Replica --> pipeline, and the variables of each module that it imports

The program is cut into records: small pickles that refer to each other by key. The sender makes
them again at each epoch, and sends nothing if they are as before. A replica rebuilds only what has
changed and what holds it, so everything else keeps the state that it has gained in the worker.

Code is imported where it can be. An import leaves a module as it was at the start, so the replica
then gives it the variables that the trainer has now.
"""
