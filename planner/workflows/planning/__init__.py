"""`recommend`, `estimate`, `check`, `export` and `verify`."""
