"""What a running stage can reach: its epoch, its worker's objects, and shared values."""
