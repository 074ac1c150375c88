"""`sink=True`: a step that is recorded once, and then replayed without the user's Python code."""
