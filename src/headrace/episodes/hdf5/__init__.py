"""HDF5 files of episodes, in the layouts of robomimic, ALOHA and D4RL."""
