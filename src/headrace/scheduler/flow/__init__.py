"""Flow control: how much work may be under way, and how large each task is."""
