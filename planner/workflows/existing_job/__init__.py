"""`planner estimate --from`."""
