"""How a batch becomes a loss. Each form that `loss` may take is one kind of objective."""
