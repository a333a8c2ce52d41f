"""`planner sweep`."""
