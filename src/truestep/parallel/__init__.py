"""The strategies by which several ranks share training, built on `torch.distributed`."""
