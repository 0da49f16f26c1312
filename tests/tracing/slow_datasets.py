"""Datasets with one slow place each, which spawned workers can import."""

import time

import numpy as np
import torch

PAUSE = 0.01


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Sized:
    def __init__(self, source=None, size=32):
        self.source, self.size = source, size

    def __len__(self):
        return self.size


class Remote(Sized):
    def __getitem__(self, index):
        sample = torch.zeros(3)
        time.sleep(PAUSE)  # stands for storage
        return sample


class Spinning(Sized):
    def __getitem__(self, index):
        spin(PAUSE)
        return index


class Rows(Sized):
    def __getitem__(self, index):
        row = self.source.iloc[index % len(self.source)]
        return len(row)


class Reopening(Sized):
    def __getitem__(self, index):
        archive = np.load(self.source)
        with archive:
            return len(archive.files)


class Transformed(Sized):
    def __getitem__(self, index):
        image, transform = self.source
        transform(image)
        return index


class Blur:
    def __call__(self, image):
        return self.smooth(image)

    def smooth(self, image):
        time.sleep(PAUSE)
        return image


class BlurModule(torch.nn.Module):
    def forward(self, image):
        time.sleep(PAUSE)
        return image


def slow_function(value):
    time.sleep(PAUSE)
    return value


class SlowCollator:
    def __call__(self, samples):
        time.sleep(4 * PAUSE)
        return samples


class Multiplying(Sized):
    """Matrix products, which NumPy's BLAS runs on a thread pool."""

    def __getitem__(self, index):
        matrix = np.ones((300, 300))
        return float((matrix @ matrix)[0, 0])


class Filtering(Sized):
    """A filter that OpenCV runs on a thread pool."""

    def __getitem__(self, index):
        import cv2

        return int(cv2.bilateralFilter(np.zeros((300, 300, 3), np.uint8), 7, 50, 50)[0, 0, 0])
