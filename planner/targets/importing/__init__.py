"""Reading a user's own launch script, log or config, for `estimate --from`."""
