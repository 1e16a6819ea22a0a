"""`cache(path)`: a finite dataset, computed once and kept in a file that all workers map."""
