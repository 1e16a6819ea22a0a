"""`mix`: several inputs without end, in fixed proportions."""
