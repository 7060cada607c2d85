"""PyTorch models from Hugging Face, and programs from `torch.export`."""
