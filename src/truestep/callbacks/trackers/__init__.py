"""Logging to MLflow and Weights & Biases.

The callbacks in `logs.py` put an entry for each step into an `EntryQueue`. An `Uploader` thread
passes the entries to `sender.py`, which runs as a separate process and calls the tracker's client.
"""
