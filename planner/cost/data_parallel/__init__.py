"""What the replicas exchange: sharded state, gradients, and their buckets and compression."""
