import functools
import itertools
import random
import time

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info
from torchvision.transforms import Compose

from tests.checks.helpers import Rows, Stream, case, load

REPEATED = "repeated-randomness"
MODULE_RNG = np.random.default_rng(0)


class Noisy(Dataset):
    def __init__(self, rng=None):
        self.rng = rng or np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([index + self.rng.random()], dtype=torch.float32)


def reseed(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


@case(REPEATED, says="workers 0 and 1 drew the same random values from dataset.rng")
def test_owned_generator():
    return load(Noisy(), workers=2)


@case(advice="")
def test_owned_generator_reseeded_in_each_worker():
    return load(Noisy(), workers=2, worker_init_fn=reseed)


@case()
def test_owned_generator_without_workers():
    return load(Noisy())


@case(training=False)
def test_owned_generator_in_evaluation():
    return load(Noisy(), workers=2)


@case(REPEATED, says="two epochs")
def test_one_worker_repeats_epochs():
    return load(Noisy(random.Random(0)), workers=1)


@case()
def test_one_persistent_worker_runs_on():
    return load(Noisy(np.random.RandomState(0)), workers=1, persistent_workers=True)


@case()
def test_the_three_global_generators():
    return load(Rows(lambda i: torch.rand(1) + random.random() + np.random.rand()), workers=2)


@case()
def test_rare_coin_flip():
    return load(Rows(lambda i: -i if random.random() < 0.0005 else i), workers=2)


@case(REPEATED, says="numpy's global generator")
def test_init_seeds_with_the_worker_id():
    return load(Rows(lambda i: np.random.rand(2)), workers=2, worker_init_fn=np.random.seed)


@case()
def test_init_seeds_persistent_workers_with_their_id():
    dataset = Rows(lambda i: np.random.rand(2))
    return load(dataset, workers=2, worker_init_fn=np.random.seed, persistent_workers=True)


@case()
def test_init_seeds_a_generator_that_nothing_uses():
    return load(Rows(lambda i: torch.rand(2)), workers=2, worker_init_fn=lambda _: random.seed(0))


class Jitter:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, x):
        return x + torch.rand(2, generator=self.generator)


@case(REPEATED, says="dataset.dataset.datasets[1].get.transforms[1].generator")
def test_nested_transform_behind_a_sound_one():
    noisy = Rows(Compose([lambda i: i + torch.randn(2), Jitter()]), 4)
    both = ConcatDataset([Rows(lambda i: torch.zeros(2), 40), noisy])
    return load(Subset(both, range(2, 44)), workers=2)


@case(REPEATED, says="rng in")
def test_generator_in_a_closure():
    rng = random.Random(1)
    return load(Rows(lambda i: i * (rng.random() < 0.5)), workers=2)


@case(REPEATED, says="the global MODULE_RNG")
def test_generator_in_a_module():
    def noise():
        return MODULE_RNG.normal(size=2)

    return load(Rows(lambda i: i + noise()), workers=2)


@case(REPEATED)
def test_bound_method_in_a_partial():
    draw = functools.partial(np.random.RandomState(0).uniform, 0)
    return load(Rows(draw), workers=2)


@case(REPEATED, says="collate_fn")
def test_generator_in_the_collate_function():
    class Mask:
        rng = None

        def __call__(self, samples):
            self.rng = self.rng or np.random.default_rng(3)
            return torch.tensor(samples) * torch.from_numpy(self.rng.random(len(samples)) < 0.5)

    return load(Rows(), workers=2, collate_fn=Mask())


@case(REPEATED, says="a generator that torch does not seed")
def test_hand_written_generator():
    state = [1]

    def get(index):
        state[0] = state[0] * 48271 % 2147483647
        return index, state[0]

    return load(Rows(get), workers=2)


@case()
def test_counters_are_not_randomness():
    calls = itertools.count()
    return load(Rows(lambda i: (i, (n := next(calls)), n % 3, n % 7 * 0.5)), workers=2)


@case()
def test_seeded_by_the_index():
    def get(index):
        np.random.seed(index)
        return np.random.rand(2) + np.random.default_rng(index).random() + torch.rand(1).item()

    return load(Rows(get), workers=2)


@case()
def test_fresh_generator_for_each_sample():
    return load(Rows(lambda i: (np.random.default_rng().random(2), time.time())), workers=2)


@case()
def test_generator_made_on_first_use_from_the_worker_seed():
    class Lazy(Noisy):
        seeded = False

        def __getitem__(self, index):
            if not self.seeded:
                self.rng.seed(get_worker_info().seed)
                self.seeded = True
            return super().__getitem__(index)

    return load(Lazy(random.Random(0)), workers=2)


@case()
def test_generator_used_only_to_build_the_data():
    dataset = Noisy()
    data = dataset.rng.random((16, 2))
    return load(Rows(lambda i: data[i] if dataset else None), workers=2)


@case()
def test_seed_from_the_epoch_and_the_worker():
    class ByEpoch(Noisy):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

    def init(worker):
        dataset = get_worker_info().dataset
        dataset.rng = np.random.default_rng([dataset.epoch, worker])

    return load(ByEpoch(), workers=2, worker_init_fn=init)


@case(REPEATED, says="seeds it with a constant")
def test_constant_seed_in_each_fetch():
    def get(index):
        torch.manual_seed(0)
        return index + torch.randn(2)

    return load(Rows(get))


@case(skipped=REPEATED)
def test_repeated_generator_that_changes_no_sample():
    rng = random.Random(0)
    return load(Rows(lambda i: i + 0 * rng.randrange(9)), workers=2)


class NoisyStream(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        info = get_worker_info()
        for i in range(info.id, 24, info.num_workers) if info else range(24):
            yield np.float32(i + self.rng.random())


@case(REPEATED, says="dataset.rng")
def test_stream_with_an_owned_generator():
    return load(NoisyStream(), workers=2)


@case()
def test_stream_reseeded_in_each_worker():
    return load(NoisyStream(), workers=2, worker_init_fn=reseed)


@case(REPEATED)
def test_stream_that_augments_from_a_constant_seed():
    def items(worker, workers):
        rng = random.Random(0)
        for i in range(worker, 24, workers):
            yield i, rng.random()

    return load(Stream(items), workers=2)


@case()
def test_stream_that_shuffles_alike_and_then_shards():
    def items(worker, workers):
        order = list(range(24))
        random.Random(7).shuffle(order)
        yield from order[worker::workers]

    return load(Stream(items), workers=2)


@case()
def test_stream_with_equally_seeded_shuffle_buffers():
    def items(worker, workers):
        rng, buffer = random.Random(7), []
        for item in range(worker, 60, workers):
            buffer.append(item)
            if len(buffer) > 4:
                yield buffer.pop(rng.randrange(len(buffer)))
        yield from buffer

    return load(Stream(items), workers=2)


@case(REPEATED, skipped=..., seconds=3)
def test_endless_resampling_from_an_owned_generator():
    rng = random.Random(0)
    return load(Stream(lambda *_: iter(lambda: rng.randrange(100), None)), workers=2)
