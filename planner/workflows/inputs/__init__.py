"""From what the user typed to a model, a cluster and a job."""
