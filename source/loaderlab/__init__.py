"""Tools that observe, check and feed PyTorch's ``DataLoader``, and never replace it."""

from loaderlab._setup import setup
from loaderlab.tracing import trace, watch

__all__ = ["setup", "trace", "watch"]
