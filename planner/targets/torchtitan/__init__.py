"""torchtitan: its rules and its export."""
