"""Ready-made tasks, and the framework that turns one into a run folder."""
