"""Records of which process loaded which batch, and when."""

from loaderlab.tracing._hotspots import Hotspot
from loaderlab.tracing._recording import trace, watch
from loaderlab.tracing._recording import unwatch as unwatch
from loaderlab.tracing._records import Batch, Epoch, Run, Summary

__all__ = ["Batch", "Epoch", "Hotspot", "Run", "Summary", "trace", "watch"]
