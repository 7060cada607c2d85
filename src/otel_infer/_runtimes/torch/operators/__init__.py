"""Records PyTorch's operators as jobs, through its RecordFunction callbacks."""
