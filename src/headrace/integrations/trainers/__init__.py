"""What each trainer needs to take a loader, and to resume it exactly.

A module with a library's name serves that library. `hooks.py` installs those that patch theirs,
`wrapping.py` has what they share, and `filler.py` and `gathering.py` keep filler out of metrics.
"""
