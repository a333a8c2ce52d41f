"""What a device holds: model state, overhead, and the peak of a step."""
