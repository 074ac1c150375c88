"""Logging to MLflow and Weights & Biases.

`logs.py` has the callbacks, which put an entry for each step into a `Backlog`. A `Courier` takes
them from there to `sender.py`, which runs in a process of its own and calls the tracker's client.
"""
