"""`mix`: several inputs in fixed proportions, without end or for one epoch."""
