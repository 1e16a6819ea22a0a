"""`write_lerobot`. A worker makes an episode's piece, and a segment of pieces becomes one file of
each kind: rows, a video for each camera, and the list of its episodes."""
