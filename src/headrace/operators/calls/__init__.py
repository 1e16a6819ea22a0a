"""The ways in which a stage calls a user's function: by row, stacked, concurrently or seeded."""
