"""The commands that read or take measurements."""
