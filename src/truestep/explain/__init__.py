"""The command `truestep explain`: replay a run up to a step, and see what went wrong in it."""
