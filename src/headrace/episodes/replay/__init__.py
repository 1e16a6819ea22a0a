"""`Replay`: a ring of steps in shared memory, which the trainer and its workers add to and sample.

`replay.py` is the public class. `ring.py` shares the memory among processes, and `columns.py`
checks what goes into it. `drawing.py` makes samples, `source.py` a dataset of them, and `saving.py`
has the stored format. The links between steps, the lock and the loops are in `native/replay/`.
"""
