"""The node's shuffle: how chunks and partitions become shards, where a node keeps them, and how they reach it."""
