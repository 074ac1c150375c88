"""The only code that knows how checkpoints and run folders of older releases differ."""
