from torch.utils.data import Dataset

from _formats.common import batches, decode, transform


def write_folder(jpegs, path):
    for index, jpeg in enumerate(jpegs):
        (path / f"{index:05d}.jpg").write_bytes(jpeg)


class Files(Dataset):
    def __init__(self, path):
        self.files = sorted(path.glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return transform(decode(self.files[index].read_bytes())), index


def load_folder(path):
    return batches(Files(path), shuffle=True)
