"""Keep data out of each worker's memory: on disk item by item, or in one shared block."""

from loaderlab.storage._dataset import WaldoDataset
from loaderlab.storage._saver import DataSaver
from loaderlab.storage._shared_list import SharedList

__all__ = ["DataSaver", "SharedList", "WaldoDataset"]
