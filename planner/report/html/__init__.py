"""The self-contained pages of `explain` and `sweep`."""
