"""Runs, times and reports workloads, and knows none of them."""
