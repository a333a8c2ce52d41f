"""`parallelize`: applying a plan to a module."""
