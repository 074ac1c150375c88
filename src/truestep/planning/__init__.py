"""The planner, which chooses how ranks share a network from a trace of one pass without values."""
