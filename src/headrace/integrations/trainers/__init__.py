"""What each trainer needs to take a loader, and to resume it exactly."""
