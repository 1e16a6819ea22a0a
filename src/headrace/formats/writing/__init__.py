"""What all writers share: parallel work, flat memory, a progress bar, and surviving a kill.

    dataset --> loader: `Writer.encode` --> `Writer.admit` --> segment files --> `Writer.pack`
                (on the workers)            (in order)         (in the draft)    and `finish`

Each element becomes a *piece* of bytes, which is appended to the open *segment* of a hidden folder,
the *draft*. When a segment is full, the format packs it into its own files. About once a second a
*journal* records how much is safely on the disk, with the loader's state at that element. So a run
that is started again cuts the open segment back to that point, and has the loader go on from there.
Only when all is written do the files move from the draft to their place.

`driver.py` runs this for any `Writer`, and `drafts.py` keeps the folder.
"""
