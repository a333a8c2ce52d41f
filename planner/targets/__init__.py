"""Per trainer: its rules, its exporter and its importer."""
