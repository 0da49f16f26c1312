from _contest import WORKERS
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import ToTensor
from ffcv.writer import DatasetWriter

from _formats.common import decode


class Decoded(list):
    def __getitem__(self, index):
        return decode(super().__getitem__(index)).numpy(), index


def write_ffcv(jpegs, path):
    fields = {"image": RGBImageField("jpg", jpeg_quality=90), "index": IntField()}
    writer = DatasetWriter(str(path / "photos.beton"), fields, num_workers=WORKERS)
    writer.from_indexed_dataset(Decoded(jpegs))


def load_ffcv(path):
    crop = CenterCropRGBImageDecoder((224, 224), ratio=224 / 256)
    pipelines = {"image": [crop, ToTensor()], "index": [IntDecoder(), ToTensor()]}
    options = dict(order=OrderOption.RANDOM, drop_last=False, pipelines=pipelines)
    return Loader(str(path / "photos.beton"), 32, WORKERS, **options)
