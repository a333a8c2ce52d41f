"""DeepSpeed: its rules and its export."""
