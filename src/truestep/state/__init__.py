"""The state of the user's own code: finding it, copying it, putting it back and saving it.

State is whatever the network and the loss can reach and change, such as buffers, attributes, lists
and random generators. It must be undone with a failed step, and saved in a checkpoint.
"""
