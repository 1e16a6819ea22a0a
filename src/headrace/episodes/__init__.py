"""Episodes of steps, samples drawn from them, and the formats that hold them.

An `Episode` holds `columns`, which stay in their files until a step is asked for. `sampling` draws
steps and windows from episodes. `rlds`, `lerobot`, `hdf5` and `zarr` read them.
"""
