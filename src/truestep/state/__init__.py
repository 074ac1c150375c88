"""The state of the user's own code: finding it, copying it, putting it back and saving it."""
