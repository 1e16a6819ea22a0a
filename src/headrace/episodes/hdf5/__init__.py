"""HDF5 files of episodes. Their layouts are in `episodes/arrays/`."""
