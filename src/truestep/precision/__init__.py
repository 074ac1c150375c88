"""Mixed precision: the AMP levels, white and black lists, the loss scale, and `diagnose`."""
