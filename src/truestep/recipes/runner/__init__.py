"""Runs any recipe in a run folder: training, resuming, scoring and exporting."""
