"""The `headrace` command. `main` parses it, and `inspecting` or `profiling` does the work."""
