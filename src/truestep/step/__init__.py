"""The training step, and the host's work around it: counting batches, retries and results.

A trainer may have several phases, each an objective with its own optimizers, such as a GAN's
generator and discriminator. They run one after the other on each step's batches.
"""
