"""What every export has: the launcher, its environment and its folder."""
