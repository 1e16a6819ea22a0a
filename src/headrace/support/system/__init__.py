"""What Headrace needs of the operating system: limits, threads, files in memory, and ranks."""
