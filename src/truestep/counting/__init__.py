"""What a batch's mean loss is the mean of, which decides the batch's share of a step."""
