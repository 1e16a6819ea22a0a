"""What Headrace knows of frameworks and trainers. The loader below knows none of them.

`pytorch/` is `hr.DataLoader`, `transfers/` serves `prefetch(to=...)`, `trainers/` lets each trainer
take a loader, and `tensorflow.py` is `hr.as_tf_dataset`. A library is imported only when asked for.
"""
