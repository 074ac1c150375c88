"""The planner, which chooses how ranks share a step from a trace of one pass on fake tensors."""
