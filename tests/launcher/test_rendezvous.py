"""The real rendezvous over loopback, with a thread for each rank."""

import contextlib
import json
import resource
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from d2dist import D2DistError, launch
from d2dist.cluster.placement import Endpoint, Placement
from d2dist.cluster.topology import RankInfo
from d2dist.launcher import connection, rendezvous
from d2dist.launcher.diagnosis import Report
from d2dist.launcher.watchdog import Watchdog
from tests.support import on_ranks


def errors_of(*infos):
    """What each rank is told. The first is the coordinator."""
    run_id = uuid.uuid4().hex

    def join(number, info):
        place = Placement("local", run_id, info.rank, info.world_size, is_coordinator=not number)
        with Watchdog(place, 60, print) as watchdog, pytest.raises(D2DistError) as caught:
            watchdog.rendezvous(info, 5)
        return str(caught.value)

    with ThreadPoolExecutor(len(infos)) as pool:
        return list(pool.map(join, range(len(infos)), infos))


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ({"world_size": 4}, "Rank 1 (b) expects 4 ranks, but rank 0 expects 2"),
        ({"rank": 0}, "Two processes claim rank 0"),
        ({"backend": "nccl"}, "Rank 0 (a) chose gloo, but rank 1 (b) chose nccl"),
    ],
)
def test_ranks_that_do_not_fit_are_all_told(other, phrase):
    first = RankInfo(0, 2, "a", "gloo")
    for error in errors_of(first, replace(first, **{"rank": 1, "node": "b", **other})):
        assert phrase in error


@contextlib.contextmanager
def rank_1_with_a_fake_coordinator():
    place = Placement("local", uuid.uuid4().hex, 1, 2, is_coordinator=False)
    with (
        rendezvous.listen(place) as server,
        Watchdog(place, 60, print) as watchdog,
        ThreadPoolExecutor() as pool,
    ):
        joined = pool.submit(watchdog.rendezvous, RankInfo(1, 2, "b", "gloo"), 30)
        with server.accept()[0] as peer:
            token = connection.token(place.run_id, "coordinator")
            peer.sendall(connection.encode("coordinator", token=token))
            assert json.loads(peer.recv(9999))["kind"] == "hello"
            yield watchdog, peer, joined


def test_a_coordinator_that_dies_in_the_rendezvous_is_named():
    with rank_1_with_a_fake_coordinator() as (_, peer, joined):
        peer.close()
        with pytest.raises(D2DistError, match=r"rank 0 \(.*\) was killed, or froze"):
            joined.result()


def test_a_coordinator_that_gives_no_diagnosis_is_named(monkeypatch):
    monkeypatch.setattr("d2dist.launcher.watchdog._DIAGNOSIS_S", 0.2)
    with rank_1_with_a_fake_coordinator() as (watchdog, peer, joined):
        topology = {"nodes": ["a", "b"], "gpu_indices": [None, None]}
        peer.sendall(connection.encode("topology", topology=topology, rank=0, address=None))
        joined.result()
        diagnosis = watchdog.fail(Report("timed out", "a timeout"))
    assert diagnosis.frozen
    assert diagnosis.text.startswith("rank 0 (a) is stuck")


def test_the_coordinator_raises_its_limit_of_open_files():
    def check(_):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, hard))
        rendezvous.listen(Placement("local", uuid.uuid4().hex, 0, 256)).close()
        return resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)

    assert on_ranks(1, check) == [True]


def test_an_address_file_that_cannot_be_written(tmp_path):
    place = Placement("local", "", endpoint=Endpoint((), file=f"{tmp_path}/absent/address"))
    with (
        pytest.raises(D2DistError, match="Cannot write --dist-url"),
        rendezvous.published(place, 1),
    ):
        pass


def test_launch_refuses_to_run_inside_a_process_group():
    def check(_):
        with pytest.raises(D2DistError, match="Remove the call of init_process_group"):
            launch(print)

    on_ranks(1, check)
