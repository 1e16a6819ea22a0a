"""Carries the user's program to workers that are fresh interpreters, at the start of each epoch.

    trainer:  pipeline --> snapshot.py --> Manifest --> sender.py --> Shipment
    worker:   Shipment --> replica.py --> pipeline, and the variables of each module it imports

The program is cut into *records*: small pickles that refer to each other by key. The trainer makes
them again for each epoch, and sends nothing if they are as before. A worker rebuilds only what has
changed and what holds it, so everything else keeps the state that it has gained there.

Code is imported where it can be. An import leaves a module as it was at the start, so the replica
then gives it the variables that the trainer has now. The steps are:

1. `records/` cuts the pipeline's objects into records, and large buffers into shared blobs.
   `objects/` knows how to take apart and rebuild each kind that pickle gets wrong.
2. `survey/` follows the code in those records to the variables that it names, and adds the light
   rest of the user's modules. `bytecode/` tells it what a piece of code names and assigns.
3. `modules/` adds the state of libraries and of the process. In a worker, it applies all that.
4. `draws/` decides which random generators need a stream of their own in each worker.
5. `checks/` refuses a program that would silently give other results in workers.

A shipment always stands alone, so a worker that starts late needs no history. Pickling again is the
test for a change, because it is exact and asks nothing of the user's objects. Only long containers
and arrays, for which that would be slow, are compared by a native digest.
"""
