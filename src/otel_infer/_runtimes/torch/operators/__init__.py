"""Records the operators of PyTorch, through its RecordFunction callbacks."""
