"""`truestep explain`: going back to a step of a run, to name what was behind it."""
