"""The token ids that every vocabulary reserves, which match MindSpore's GRU script."""

UNKNOWN, PAD, START, END = range(4)
MARKS = ("<unk>", "<pad>", "<sos>", "<eos>")
