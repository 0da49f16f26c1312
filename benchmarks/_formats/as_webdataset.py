import webdataset as wds

from _formats.common import batches, decode, transform


def write_webdataset(jpegs, path):
    with wds.ShardWriter(f"file:{path}/%d.tar", len(jpegs) // 8, verbose=0) as writer:
        for index, jpeg in enumerate(jpegs):
            writer.write({"__key__": str(index), "jpg": jpeg})


def from_tar(sample):
    return transform(decode(sample["jpg"])), int(sample["__key__"])


def load_webdataset(path):
    shards = [f"file:{shard}" for shard in sorted(path.glob("*.tar"))]
    dataset = wds.WebDataset(shards, shardshuffle=8, detshuffle=True)
    return batches(dataset.shuffle(100).map(from_tar))
