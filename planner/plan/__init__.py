"""Jobs, layouts and saved plans."""
