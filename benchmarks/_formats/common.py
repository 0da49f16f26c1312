import torch
from _contest import WORKERS
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg


def decode(jpeg):
    data = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
    return decode_jpeg(data).permute(1, 2, 0)


def transform(image):
    return image[16:240, 16:240]


def batches(dataset, **options):
    return DataLoader(dataset, 32, num_workers=WORKERS, persistent_workers=True, **options)
