"""A runner for each kind of segment. It hands out tasks, and puts their output in order."""
