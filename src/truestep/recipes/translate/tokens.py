"""The ids that every vocabulary reserves. They are those of MindSpore's GRU script."""

UNKNOWN, PAD, START, END = range(4)
MARKS = ("<unk>", "<pad>", "<sos>", "<eos>")
