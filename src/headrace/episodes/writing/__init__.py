"""The writers of episodes, on the machinery of `formats/writing`.

`contents.py` sorts an episode into its data and the bookkeeping that a writer remakes. `images.py`
and `clips.py` turn cameras into files and video. Each format then has a folder, with the part that
runs on the workers, and the `Writer` that puts their pieces together.
"""
