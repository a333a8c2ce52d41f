"""The space as a tree, with a lower bound on the step time below each node."""
