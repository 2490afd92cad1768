import numpy as np

from models.split import Split
from models.training.batch_source import InMemoryBatches

SPLIT = Split(np.zeros((10, 2)), np.arange(10))


def targets(source, epoch, start=0):
    return [split.targets[indices].tolist() for split, indices in source.batches(epoch, start)]


def test_an_epoch_has_every_row_once_in_an_order_that_depends_on_the_seed_and_the_epoch():
    source = InMemoryBatches(SPLIT, batch_size=4, seed=0)
    batches = targets(source, 0)
    assert source.steps_per_epoch == 3 and list(map(len, batches)) == [4, 4, 2]
    assert sorted(np.concatenate(batches)) == list(range(10))
    assert targets(source, 1) != batches != targets(InMemoryBatches(SPLIT, batch_size=4, seed=1), 0)


def test_a_resampled_epoch_can_be_resumed_from_any_batch():
    split = SPLIT._replace(resample=lambda rng: SPLIT._replace(targets=rng.random(10)))
    source = InMemoryBatches(split, batch_size=4, seed=0)
    batches = targets(source, 2)
    assert [targets(source, 2, start) for start in range(3)] == [batches, batches[1:], batches[2:]]
    assert set(np.concatenate(batches)).isdisjoint(np.concatenate(targets(source, 3)))
