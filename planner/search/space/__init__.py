"""The layouts, layer strategies and collective settings that a trainer allows."""
