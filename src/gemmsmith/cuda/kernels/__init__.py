"""The kernel families that need NVIDIA's tensor cores."""
