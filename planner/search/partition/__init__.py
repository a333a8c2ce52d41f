"""One layout's stage boundaries and layer strategies: a greedy solution, then the ILP."""
