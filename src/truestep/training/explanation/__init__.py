"""Which samples and which layer are behind a step's loss and gradient."""
