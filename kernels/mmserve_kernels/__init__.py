"""Triton kernels, each beside its plain PyTorch twin. Internal to mmserve."""
