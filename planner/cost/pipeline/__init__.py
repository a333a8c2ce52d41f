"""Pipeline schedules, stages and the timeline that plays them."""
