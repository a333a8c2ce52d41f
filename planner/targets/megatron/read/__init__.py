"""Reading Megatron's settings, from a script, a log or any mapping of their names."""
