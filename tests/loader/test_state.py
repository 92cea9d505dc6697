import itertools
import json
import multiprocessing

import pytest

from d2dist import D2DistError, build_train_loader

RECORDS = [{"id": n, "height": 10 + n % 7, "width": 40 - n % 11} for n in range(30)]


def build(mapper=None, **options):
    return build_train_loader(RECORDS, mapper=mapper, **{"total_batch_size": 4, **options})


def take(batches, steps):
    return [[each["id"] for each in batch] for batch in itertools.islice(batches, steps)]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_counts_batches_taken_and_not_those_loaded_ahead(workers):
    loader = build(num_workers=workers, start_step=3)
    batches = iter(loader)
    assert loader.state_dict()["step"] == 3
    take(batches, 9)
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["step"] == 12
    (other := build()).load_state_dict(state)  # it had drawn a seed of its own
    assert take(other, 9) == take(batches, 9)


def test_an_open_iterator_follows_a_loaded_state():
    loader = build()
    batches, state = iter(loader), loader.state_dict()
    first = take(batches, 5)
    loader.load_state_dict(state | {"step": 2})
    assert take(batches, 3) == first[2:]


def test_another_number_of_ranks_takes_the_same_state():
    loader, halves = build(), [build(rank=rank, world_size=2) for rank in range(2)]
    take(batches := iter(loader), 5)
    for half in halves:
        half.load_state_dict(loader.state_dict())
    steps = zip(*(take(half, 4) for half in halves), strict=True)
    assert [sorted(first + second) for first, second in steps] == [*map(sorted, take(batches, 4))]


def test_a_refused_state_changes_nothing():
    loader, state = build(), build(total_batch_size=2, start_step=5).state_dict()
    before = loader.state_dict()
    with pytest.raises(D2DistError, match="total_batch_size was 2 and is now 4"):
        loader.load_state_dict(state)
    with pytest.raises(D2DistError, match="step must be an integer"):
        loader.load_state_dict({})
    assert loader.state_dict() == before
    loader.load_state_dict(state, allow_changes=True)
    assert loader.state_dict() == state | {"total_batch_size": 4, "oriented": 4}


def test_leaving_the_block_ends_the_workers_and_keeps_the_place():
    before = set(multiprocessing.active_children())
    with build(num_workers=2, seed=0) as loader:
        first = take(batches := iter(loader), 2)
        assert len(set(multiprocessing.active_children()) - before) == 2
    assert set(multiprocessing.active_children()) <= before
    assert first + take(batches, 2) == take(build(seed=0), 4)


def test_a_mapper_that_raises_stop_iteration_does_not_restart_the_batches():
    class Exhausted:
        left = iter(range(10))

        def output_shape(self, height, width):
            return height, width

        def __call__(self, record):
            return {**record, "n": next(self.left)}

    assert len(take(build(Exhausted()), 9)) == 2
