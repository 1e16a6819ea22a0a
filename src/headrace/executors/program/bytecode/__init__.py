"""What the user's compiled code names, assigns and resets."""
