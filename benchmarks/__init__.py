"""Measures torch-nvops beside eager PyTorch, torch.compile and Liger. Run `python -m benchmarks --help`."""
