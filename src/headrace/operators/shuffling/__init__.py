"""The full shuffle, which permutes positions, and the buffered shuffle of a stream."""
