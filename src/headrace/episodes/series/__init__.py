"""`series`: the rows of a table, grouped and sorted into episodes.

    blocks of rows --> chunks by column --> sorted runs --> merged table --> episodes
                       (`chunks.py`)        (`sorting.py`)                   (`columns.py`)

A pre-pass sorts as much as fits in memory at a time, and spills each such run to a temporary file.
The runs are then merged into a second file, column by column, which all processes map. An episode
is a range of its rows. Neither file has a name, so nothing is left however a process ends.
"""
