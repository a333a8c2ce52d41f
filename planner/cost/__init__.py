"""The cost model: a pure function from model, cluster, job and layout to a prediction."""
