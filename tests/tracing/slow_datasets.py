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


class Warping(Sized):
    """A transform that OpenCV runs on a thread pool."""

    def __getitem__(self, index):
        import cv2

        image, matrix = np.zeros((900, 900, 3), np.uint8), 0.7 * np.eye(2, 3)
        return int(cv2.warpAffine(image, matrix, (1200, 1200), flags=cv2.INTER_CUBIC)[0, 0, 0])


def two_opencv_threads(worker):
    import cv2

    cv2.setNumThreads(2)
