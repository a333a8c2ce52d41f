"""`planner explain`."""
