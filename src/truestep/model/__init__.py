"""The user's network and loss, as a pass runs them."""
