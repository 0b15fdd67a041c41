"""The engine for DistributedDataParallel. DDP keeps its forward, buffers and `no_sync`; its reducer is replaced."""
