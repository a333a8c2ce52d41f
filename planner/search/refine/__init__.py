"""Improves a finalist by small changes, judged by the cost model's own price."""
