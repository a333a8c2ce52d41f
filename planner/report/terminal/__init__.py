"""The terminal views, one for each command."""
