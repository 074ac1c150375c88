"""Where checkpoints are kept: one interface, for a disk and for any fsspec store."""
