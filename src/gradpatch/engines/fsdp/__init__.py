"""The engine of a model that FSDP2 shards. A rank that skips a unit serves the ranks that use it."""
