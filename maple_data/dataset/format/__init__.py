"""What the stored bytes mean: the manifest, the tables, and shards in either container."""
