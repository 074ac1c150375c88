"""Mixed precision: levels and lists, the loss scale, and the diagnosis of faults."""
