"""The NVIDIA back end."""
