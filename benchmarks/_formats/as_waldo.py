import torch

from _formats.common import batches, decode, transform
from loaderlab.storage import DataSaver, WaldoDataset


def write_waldo(jpegs, path):
    mask = torch.zeros(256, 256, dtype=torch.uint8)
    with DataSaver(path) as saver:
        for index, jpeg in enumerate(jpegs):
            saver.write_image(str(index), {"img": decode(jpeg), "mask": mask})
        saver.write_index()


def from_waldo(item):
    return transform(item["img"]), int(item["name"])


def load_waldo(path):
    return batches(WaldoDataset(path, transform=from_waldo), shuffle=True)
