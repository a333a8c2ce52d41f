"""`planner tune`: corrects the model by real runs, and chooses the layout to run next."""
