"""Plain PyTorch through `planner.runtime.parallelize`: its rules and its export."""
