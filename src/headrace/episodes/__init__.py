"""Episodes of steps, samples drawn from them, and the formats that hold them.

An `Episode` holds `columns`, which stay in their files until a step is asked for. `sampling` draws
steps and windows from episodes. `rlds`, `lerobot`, `hdf5` and `zarr` read them.

A column is an array or a `LazyColumn`: a small reference that reads the steps asked for and keeps
nothing. Slices, stitches and `resize` wrap those references. Open files, decoders and decoded
columns live in a `BoundedCache` of each process.

`steps` works out a block's indices at once, and has each column write straight into the block's
array. Small columns in memory are one array for all episodes (`sampling/flat.py`). A video column
knows which of its steps share a key frame. A pool decodes and holds such a group at a time
(`sampling/held.py`), and a disk cache divides its work among threads by them.

The disk cache lies below episodes, so `on_disk/` registers how they are stored, and
`headrace/__init__.py` names it as an extension to load at first need.
"""
