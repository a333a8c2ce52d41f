"""Accelerate: its rules and its export."""
