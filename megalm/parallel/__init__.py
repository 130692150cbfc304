"""Process groups, a parameter's shards, and data parallelism."""
