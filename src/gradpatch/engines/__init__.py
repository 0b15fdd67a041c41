"""The engines, which follow the protocol in `step/engine.py`: one for DDP, and one for a module with no wrapper."""
