"""The commands that look into a run's steps: `truestep explain`, `diff` and `verify`."""
