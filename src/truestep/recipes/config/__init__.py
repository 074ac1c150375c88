"""Settings: their types, and how they are read from YAML and the command line."""
