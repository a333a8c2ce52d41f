"""What a shell script would run, worked out from its syntax tree. Nothing is run."""
