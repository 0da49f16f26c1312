"""Healthy loaders that others wrote get no finding; a fault put into one is still found."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, random_split

from loaderlab import check
from loaderlab.collate import Collate, Pad, send_inline
from loaderlab.photos import write_photos
from loaderlab.samplers import LengthBucketSampler
from loaderlab.storage import DataSaver, SharedList, WaldoDataset
from loaderlab.toy import ToyDataset
from tests.checks.helpers import AMPLE, case, codes, load, not_on_windows

any_workers = pytest.mark.parametrize("workers", [0, 2])


def augment(*more):
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3)]
    scale = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2], inplace=True)]
    return v2.Compose([*steps, *scale, *more])


def tensors():
    return TensorDataset(torch.randn(40, 3), torch.arange(40) % 2)


def table():
    import datasets

    rows = {"x": np.arange(120, dtype=np.float32).reshape(40, 3), "y": [0, 1] * 20}
    return datasets.Dataset.from_dict({**rows, "text": ["a", "bc"] * 20})


@any_workers
@case()
def test_image_folder(tmp_path, workers):
    from torchvision.datasets import ImageFolder

    write_photos(tmp_path, 20, sides=(32, 48))
    return load(ImageFolder(tmp_path, augment()), workers=workers, shuffle=True)


@any_workers
@case()
def test_fake_data(workers):
    from torchvision.datasets import FakeData

    return load(FakeData(20, (3, 24, 24), transform=augment()), workers=workers, shuffle=True)


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, image):
        return image + self.rng.normal()


@case("repeated-randomness", says="dataset.dataset.transform.transforms[6].rng")
def test_a_fault_among_torchvisions_transforms():
    from torchvision.datasets import FakeData

    return load(Subset(FakeData(20, (3, 24, 24), transform=augment(Noise())), range(12)), workers=2)


@any_workers
@case(advice="")
def test_tensor_dataset(workers):
    return load(tensors(), workers=workers, shuffle=True, drop_last=True)


@any_workers
@case(advice="")
def test_random_split_and_other_wrappers(workers):
    parts = random_split(tensors(), [0.7, 0.3])
    return load(StackDataset(ConcatDataset(parts), tensors()), workers=workers, shuffle=True)


@any_workers
@case(advice="")
def test_hugging_face_table(workers):
    return load(table().with_format("torch"), workers=workers, shuffle=True)


@case(advice="")
def test_hugging_face_table_on_disk(tmp_path):
    import datasets

    table().save_to_disk(tmp_path)
    return load(datasets.load_from_disk(tmp_path).with_format("torch"), workers=2, shuffle=True)


@any_workers
@case(skipped=...)
def test_hugging_face_stream(workers):
    stream = table().to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
    return load(stream.with_format("torch"), workers=workers)


@not_on_windows
@any_workers
def test_torchdatas_loader_keeps_its_state(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(ToyDataset(), 4, shuffle=True, num_workers=workers)
    report = check(loader, seconds=AMPLE)
    assert report.ok and not report.skipped, str(report)
    batches = iter(loader)
    seen = next(batches)["index"].tolist()
    assert check(loader, seconds=AMPLE).ok
    seen += [index for batch in batches for index in batch["index"].tolist()]
    assert sorted(seen) == list(range(24))


@not_on_windows
def test_a_fault_in_torchdatas_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    report = check(StatefulDataLoader(ToyDataset(ragged=True), 4), seconds=AMPLE)
    assert codes(report.findings) == ["collate-error"]


@any_workers
@case(advice="")
def test_our_own_tools(workers):
    samples = SharedList(list(ToyDataset(ragged=True)))
    sampler = LengthBucketSampler([len(sample["tokens"]) for sample in samples], batch_size=4)
    collate = send_inline(Collate({"tokens": Pad()}))
    return load(samples, 1, workers, batch_sampler=sampler, collate_fn=collate)


@any_workers
@case(advice="")
def test_a_cached_waldo_dataset(tmp_path, workers):
    with DataSaver(tmp_path / "data") as saver:
        for i in range(12):
            saver.write_image(
                str(i), {"img": np.full((4, 4), i, "f4"), "mask": np.eye(4, dtype="u1")}
            )
        saver.write_index()
    return load(WaldoDataset(tmp_path / "data", cache=True), workers=workers, shuffle=True)


@not_on_windows
def test_an_endless_sampler_never_counts_more_samples_than_there_are():
    from timm.data.loader import MultiEpochsDataLoader

    report = check(MultiEpochsDataLoader(ToyDataset(64), 8, shuffle=True), seconds=AMPLE)
    assert report.ok and "collate-error" in report.passed, str(report)
