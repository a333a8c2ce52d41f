"""Megatron-LM: its rules, its export and the reading of its arguments."""
