"""`planner colocate`."""
