"""The precision doctor, which finds the layer at which half precision fails."""
