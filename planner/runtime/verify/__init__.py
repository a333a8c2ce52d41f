"""Running a plan on real or fake ranks, and probing a cluster."""
