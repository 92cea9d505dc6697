import os

import pytest

from d2dist.cluster import allocation
from d2dist.cluster.ancestry import Process
from d2dist.cluster.detect import detect
from d2dist.cluster.flags import Flags
from d2dist.errors import D2DistError
from tests.support import RECORDED

STALE = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "old"}


def task(launch, number=0, **more):
    return RECORDED[launch]["env"] | RECORDED[launch]["tasks"][number]["env"] | more


def place(env, *ancestors, pid=-1, launcher="auto", **flags):
    return detect(env, launcher, Flags(**flags), [Process(pid, env), *ancestors])


@pytest.mark.parametrize("launch", RECORDED)
def test_recorded_launch(launch):
    worlds = {}
    for number, each in enumerate(RECORDED[launch]["tasks"]):
        found, truth = place(task(launch, number)), each["truth"]
        assert (found.rank, found.world_size) == (truth["rank"], RECORDED[launch]["world"])
        assert (found.local_rank, found.local_size) == (truth["local_rank"], truth["local_size"])
        worlds.setdefault(found.run_id, []).append((found, truth["host"]))
    for members in worlds.values():
        assert sorted(found.rank for found, _ in members) == list(range(RECORDED[launch]["world"]))
        (host,) = [host for found, host in members if found.is_coordinator]
        for found, own_host in members:
            assert found.ports == members[0][0].ports
            assert host in found.endpoint.addresses or own_host == host


def test_job_step_and_restart_each_change_the_run():
    changes = [{}, {"SLURM_JOB_ID": "99"}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}]
    assert len({place(task("2x2", **change)).run_id for change in changes}) == 4


def test_variables_that_came_in_with_srun_lose():
    env = task("2x2", 3, **STALE)
    assert place(env, Process(int(env["SLURM_TASK_PID"]), env)).launcher == "slurm"


def test_variables_set_inside_the_task_win():
    outer = task("2x2", 3)
    assert place(outer | STALE, Process(int(outer["SLURM_TASK_PID"]), outer)).launcher == "torchrun"


def test_a_scripts_copy_of_slurms_variables_changes_nothing():
    outer = task("2x2", 3)
    assert place(outer | {"RANK": "3", "WORLD_SIZE": "4"}, Process(1, outer)).launcher == "slurm"


def test_a_conflict_shows_both_values_until_a_launcher_is_forced():
    env = task("mpirun_local", 1, **STALE)
    with pytest.raises(D2DistError, match=r"rank 0 of 1.*rank 1 of 2.*d2dist.launch.launcher"):
        place(env)
    assert place(env, launcher="mpi").rank == 1
    assert place(env, launcher="local").world_size == 1


def test_horovod():
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "GLOO_RENDEZVOUS_ADDR")
    found = place({f"HOROVOD_{n}": v for n, v in zip(names, [*"34121", "main"], strict=True)})
    assert (found.rank, found.world_size, found.local_rank, found.node_rank) == (3, 4, 1, 1)
    assert found.endpoint.addresses[0] == "main"


def test_explicit_addresses_count_and_defaults_do_not():
    stock = f"tcp://127.0.0.1:{2**15 + 2**14 + os.getuid() % 2**14}"
    for url in ("auto", stock):
        assert place(task("2x2"), dist_url=url) == place(task("2x2"))
    found = place(task("2x2"), dist_url="tcp://fast0:1234")
    assert (found.endpoint.addresses, found.ports) == (("fast0",), (1234,))
    found = place(task("2x2", MASTER_ADDR="fast1", MASTER_PORT="99"), dist_url="env://")
    assert (found.endpoint.addresses, found.ports[0]) == (("fast1",), 99)
    assert place(task("2x2"), port=4321).ports == (4321,)
    assert place(task("resv_ports")).ports[0] == 12093


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({}, {"launcher": "slurm"}, "Start the command with srun"),
        ({}, {"launcher": "slrum"}, "Did you mean 'slurm'"),
        ({}, {"num_machines": 2, "dist_url": "auto"}, "needs --dist-url"),
        ({}, {"num_machines": 2, "machine_rank": 2}, "--machine-rank .* but it is 2"),
        ({}, {"machine_rank": 1}, "--machine-rank 1 needs a --num-machines"),
        ({}, {"dist_url": "tcp://a:1", "port": 2}, "port=2 contradicts --dist-url"),
        ({}, {"dist_url": "tcp://host:port"}, "'tcp://host:port' cannot be used"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, {}, "RANK should be an integer, but it is 'x'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "rank 2 in a world of 2"),
        (task("2x2"), {"num_machines": 3}, "--num-machines 3 .* node 0 of 2"),
    ],
)
def test_bad_input(env, flags, message):
    with pytest.raises(D2DistError, match=message):
        place(env, **flags)


def test_a_missing_rank_is_located_without_guessing_wrongly():
    assert place(task("uneven_3n5t")).locate([3, 4], {0: "n1"}) == ["n2", "n3"]
    assert place(task("cyclic")).locate([1, 2], {0: "n1", 2: "n1"}) == ["n2", "n1"]
    assert place(task("arbitrary", 1)).locate([0], {1: "n1", 2: "n1"}) == ["n2"]


def test_stock_flags_work_under_a_scheduler_that_starts_one_copy_a_machine():
    flags = {"num_gpus": 8, "num_machines": 2, "machine_rank": 1, "dist_url": "tcp://a:1"}
    found = place({"RANK": "1", "WORLD_SIZE": "2"}, **flags)
    assert (found.rank, found.world_size, found.spawn) == (8, 16, 8)


def test_two_runs_in_one_task_stay_apart():
    assert place(task("1x1"), num_gpus=2).run_id != place(task("1x1"), num_gpus=2).run_id


def test_only_this_step_is_killed(scontrol, tmp_path):
    scontrol('echo "$*" >>killed')
    (tmp_path / "scontrol").rename(tmp_path / "scancel")
    for step in ("3", "batch", ""):
        allocation.kill_step({"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step})
    assert (tmp_path / "killed").read_text() == "--ctld --signal=KILL 7.3\n"


def test_a_node_whose_name_does_not_resolve_is_looked_up(scontrol, monkeypatch):
    scontrol('echo "NodeName=$4 NodeAddr=$4-ib NodeHostName=$4.site Reason=x NodeAddr=free-text"')
    env = task("2x2")
    for resolves, addresses in [(True, ("n1",)), (False, ("n1", "n1-ib", "n1.site"))]:
        monkeypatch.setattr(allocation, "_resolves", lambda _, answer=resolves: answer)
        assert allocation.with_reachable_nodes(place(env), env).endpoint.addresses == addresses


def daemon(step):
    return Process(1, {}, [f"slurmstepd: [7.{step}]"])


IN_A_TASK = Process(9, {}, has_terminal=False)
CGROUP_V2 = "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_1\n"
CGROUP_V1 = "4:memory:/slurm/uid_1000/job_7/step_0/task_1\n"


@pytest.mark.parametrize(
    ("processes", "answer"),
    [
        ([IN_A_TASK, daemon(0)], "echo StepId=7.0 Tasks=2"),
        ([IN_A_TASK, daemon(0)], "exit 1"),
        ([IN_A_TASK, Process(2, task("2x2")), daemon(0)], "echo Tasks=1"),
        ([IN_A_TASK._replace(cgroups=CGROUP_V1)], "exit 1"),
        ([IN_A_TASK._replace(cgroups=CGROUP_V2)], "exit 1"),
    ],
)
@pytest.mark.parametrize("env", [{}, {"SLURM_JOB_ID": "7"}])
def test_a_task_without_its_variables_does_not_train_alone(scontrol, processes, answer, env):
    scontrol(answer)
    with pytest.raises(D2DistError, match=r"step 7\.0.* --cleanenv .*launcher=local"):
        detect(env, "auto", Flags(), processes)
    assert detect(env, "local", Flags(), processes).world_size == 1
    by_hand = Flags(num_machines=2, dist_url="tcp://n1:1234")
    assert detect(env, "auto", by_hand, processes).world_size == 2


@pytest.mark.parametrize(
    "processes",
    [
        [IN_A_TASK, daemon("batch")],
        [IN_A_TASK, daemon("extern")],
        [IN_A_TASK, daemon(1)],
        [IN_A_TASK, Process(2, task("1x1")), daemon(0)],
        [IN_A_TASK._replace(has_terminal=True), daemon(0)],
    ],
    ids=["sbatch", "ssh", "one task by scontrol", "one task by its parent", "a terminal"],
)
def test_a_process_that_is_known_to_be_alone_needs_no_variables(scontrol, processes):
    scontrol('[ "$4" = 7.1 ] && echo Tasks=1')
    assert detect({}, "auto", Flags(), processes).world_size == 1
