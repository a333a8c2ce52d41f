"""The candidate space, its bounds and the ILP."""
