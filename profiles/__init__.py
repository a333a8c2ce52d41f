"""Built-in models, devices, clusters and software profiles. Data only."""
