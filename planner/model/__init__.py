"""The layer graph, and the readers that build it."""
