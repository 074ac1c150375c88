"""What recipes are built from: the base class, and readers of users' files."""
