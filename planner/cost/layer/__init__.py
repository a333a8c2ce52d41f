"""One layer on one rank: its operators' time and memory, and the transfers that model parallelism adds."""
