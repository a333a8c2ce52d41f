"""What a training run printed: its job, its layout, its step time, its memory, and whether it ran out."""
