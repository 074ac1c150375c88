"""All that differs from one kind of device to another."""
