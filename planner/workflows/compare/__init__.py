"""`planner compare`."""
