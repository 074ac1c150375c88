"""Counting the items that a batch's loss averages over, which decides its share of a step."""
