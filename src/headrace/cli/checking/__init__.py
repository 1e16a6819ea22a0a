"""`headrace check`: reads all of a dataset of episodes, and says what is wrong with it, and where.

`parts` opens what can be opened. Workers examine an episode at a time (`examining`), and send back
only a small record. `tally` compares those records, and `report` shows the result.
"""
