"""The links that a group of ranks spans, and the time of a collective over them."""
