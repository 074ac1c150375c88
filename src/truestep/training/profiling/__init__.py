"""Measures a run from outside its step: the time of each part and layer, and the FLOPs."""
