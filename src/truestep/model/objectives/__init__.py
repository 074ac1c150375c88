"""Objectives, which turn a batch into a loss. There is one for each form that `loss` may take."""
