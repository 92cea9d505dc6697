"""Launches with real processes, on real SLURM where the layout needs it."""

import json
import os
import re
import shutil
import socket
from datetime import timedelta

import pytest

import d2dist
from d2dist.cluster.detect import detect
from tests.commands import Command, Forked
from tests.conftest import missing, needs_module
from tests.launcher.probing import PROBE, step_of
from tests.support import PYTHON, wait_until

MPI_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
TORCHRUN = "python -m torch.distributed.run"


def assert_right(folder, hosts):
    """Each rank's view agrees with the host that it really ran on. `hosts` is by rank."""
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(len(hosts))]
    assert len(list(folder.iterdir())) == len(hosts)
    assert [each["host"] for each in ranks] == hosts
    nodes = list(dict.fromkeys(hosts))
    for rank, (found, host) in enumerate(zip(ranks, hosts, strict=True)):
        local_ranks = [other for other, its_host in enumerate(hosts) if its_host == host]
        assert (found["rank"], found["world_size"]) == (rank, len(hosts))
        assert found["local"] == found["own_local"] == [local_ranks.index(rank), len(local_ranks)]
        assert found["node"] == [nodes.index(host), len(nodes)]
        assert (found["local_ranks"], found["local_hosts"]) == (
            local_ranks,
            [host] * len(local_ranks),
        )
        assert found["folders"] == [str(folder)] * len(hosts)
        assert (found["backend"], found["device"]) == ("gloo" if hosts[1:] else None, "cpu")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


# name: (sbatch's options or None, the command, each rank's node)
LAYOUTS = {
    "one node": (None, "srun -N1 -n4 {task}", "1111"),
    "even": ("-N2 --ntasks-per-node=2", "srun {task}", "1122"),
    "uneven 3+1": (None, "srun -N2 -n4 {task}", "1112"),
    "uneven 3+1+1": (None, "srun -N3 -n5 {task}", "11123"),
    "cyclic": (None, "srun -N2 --ntasks-per-node=2 -m cyclic {task}", "1212"),
    "plane": (None, "srun -N2 -n6 -m plane=2 {task}", "112111"),
    "arbitrary": (None, "srun -n4 -m arbitrary -w n2,n1,n1,n2 {task}", "2112"),
    "part of the job": ("-N3 --ntasks-per-node=2", "srun -N2 -n4 -w n2,n3 {task}", "2233"),
    "heterogeneous": (None, "srun -N1 -n1 {task} : -N2 -n4 {task}", "12223"),
    "heterogeneous batch": ("-N1 -n1 : -N1 -n1", "srun {task} : {task}", "12"),
    "one task a node": ("-N2 --ntasks-per-node=1", "srun {task} --num-gpus 2", "1122"),
    "--num-gpus never multiplies": (None, "srun -N1 -n2 {task} --num-gpus 2", "11"),
    "stale variables": (
        "-N2 -n2",
        "export RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x MASTER_ADDR=n4; "
        "srun bash -c '{task}; true'",
        "12",
    ),
    "srun torchrun": (
        "-N2 --ntasks-per-node=1",
        f"srun {TORCHRUN} --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d "
        "--rdzv-endpoint=n1:29400 --no-python {task}",
        "1122",
    ),
    "mpirun": ("-N2 --ntasks-per-node=2", "mpirun --bind-to none {task}", "1122"),
    "inherited from a --pty shell": (
        "-N2 -n2",
        "SLURM_PTY_PORT=40123 srun --unbuffered bash -c '{task}; true'",
        "12",
    ),
    "a batch script that is its own task": (
        "-N1 -n2",
        'if [ -z "$1" ]; then srun sh "$0" inner; else {task}; fi; exit',
        "11",
    ),
    "--pty runs a wrapper": (
        None,
        "script -qec 'srun -N2 -n2 --pty timeout --foreground 200 {task}' /dev/null",
        "12",
    ),
    "--pty runs the program": (None, "script -qec 'srun -N2 -n2 --pty {task}' /dev/null", "12"),
}


def run_on(cluster, tmp_path, options, command):
    command = command.format(task=f"python {PROBE} {tmp_path}/ranks")
    if options is None:
        return cluster.run("bash", "-c", command).succeeds().output
    log = tmp_path / "log"
    job = cluster.sbatch("-o", log, *options.split(), "--wrap", command, env=MPI_AS_ROOT)
    assert cluster.final_state(job).startswith("COMPLETED"), log.read_text()
    return log.read_text()


@pytest.mark.parametrize(
    "layout",
    [pytest.param(n, marks=() if n == "uneven 3+1" else pytest.mark.long) for n in LAYOUTS],
)
def test_layout(cluster, tmp_path, layout):
    options, command, nodes = LAYOUTS[layout]
    if "mpirun" in command and not shutil.which("mpirun"):
        missing("Needs Open MPI: apt-get install openmpi-bin")
    output = run_on(cluster, tmp_path, options, command)
    assert_right(tmp_path / "ranks", [f"n{node}" for node in nodes])
    assert output.count(f"nodes: {len(set(nodes))}, ranks: {len(nodes)}, backend: gloo") == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "command", "host"),
    [
        ("-n4", "{task}", "n1"),
        (None, "salloc -Q -N2 -n4 {task}", "login"),
        (None, "script -qec \"srun -n4 --pty bash -c '[ -t 0 ] && {task}; true'\" /dev/null", "n1"),
    ],
    ids=["sbatch", "salloc", "a shell under --pty"],
)
def test_without_srun_it_runs_alone_and_warns_once(cluster, tmp_path, options, command, host):
    output = run_on(cluster, tmp_path, options, command)
    assert_right(tmp_path / "ranks", [host])
    assert output.count("put srun before the command") == 1


@pytest.mark.long
def test_tasks_whose_environment_was_cleared_do_not_train_alone(cluster, tmp_path):
    task = "sh", "-c", f'exec env -i PYTHONPATH="$PYTHONPATH" {PYTHON} {PROBE} {tmp_path}/ranks'
    output = cluster.run("srun", "-N2", "-n2", *task).fails().output
    assert output.count("SLURM's variables do not reach it") == 2
    assert not (tmp_path / "ranks").exists()


@pytest.mark.long
def test_a_job_that_a_task_submitted_is_no_task_of_that_step(cluster, tmp_path):
    submit = (
        f"sbatch --parsable -n1 -w n3 -o {tmp_path}/log --wrap 'exec python {PROBE} {tmp_path}/r'"
    )
    job = cluster.ask("srun", "-N2", "-n2", "bash", "-c", f"[ $SLURM_PROCID = 0 ] || {submit}")
    assert cluster.final_state(job, 100) == "COMPLETED"
    assert_right(tmp_path / "r", ["n3"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("hosts", "options", "command"),
    [
        ("", None, "srun -N2 -n3 {task}"),
        ("127.0.1.1 n2", "-N2 -n3", f"srun env PATH={os.path.dirname(PYTHON)} {{task}}"),
    ],
    ids=["only NodeAddr works", "no scontrol, and a name on loopback"],
)
def test_node_names_need_not_resolve(cluster, tmp_path, hosts, options, command):
    with cluster.with_hosts_file(f"127.0.0.1 localhost\n10.77.0.254 login\n{hosts}\n"):
        run_on(cluster, tmp_path, options, command)
    assert_right(tmp_path / "ranks", ["n1", "n1", "n2"])


@pytest.mark.long
def test_two_steps_at_once_form_two_worlds(cluster, tmp_path):
    both = "for g in a b; do srun --exact -N2 -n2 --ntasks-per-node=1 {task}$g & done; wait"
    run_on(cluster, tmp_path, "-N2 --ntasks-per-node=2", both)
    for name in "ab":
        assert_right(tmp_path / f"ranks{name}", ["n1", "n2"])


@pytest.mark.long
def test_submitit(cluster, tmp_path):
    needs_module("submitit")
    script = f"""
import submitit, d2dist, socket
def where():
    return d2dist.get_rank(), d2dist.get_local_rank(), d2dist.all_gather(socket.gethostname())
executor = submitit.SlurmExecutor("{tmp_path}")
executor.update_parameters(nodes=2, ntasks_per_node=1)
print(executor.submit(d2dist.launch, where, device="cpu").job_id)
"""
    job = cluster.run(PYTHON, "-c", script).succeeds().output.split()[-1]
    assert cluster.final_state(job) == "COMPLETED"
    results = needs_module("submitit").SlurmJob(tmp_path, job, tasks=(0, 1)).results()
    assert results == [(0, 0, ["n1", "n2"]), (1, 0, ["n1", "n2"])]


@pytest.mark.long
def test_spawns_outside_slurm_and_quiets_other_ranks(tmp_path):
    output = Command(PYTHON, PROBE, tmp_path, "--num-gpus=2", "--quiet").succeeds().output
    assert_right(tmp_path, [socket.gethostname()] * 2)
    assert re.search(r"\[\d\d:\d\d:\d\d\] hello from 0", output)
    assert "hello from 1" not in output
    assert "forced from 1" in output


def test_print_is_restored_and_files_are_not_quieted(tmp_path, capsys):
    def main():
        with open(tmp_path / "data", "w") as file:
            print("data", file=file)
        return 7

    assert d2dist.launch(main, quiet_ranks=True, device="cpu", launcher="local") == 7
    print("back")
    assert capsys.readouterr().out == "back\n"
    assert (tmp_path / "data").read_text() == "data\n"


@pytest.mark.long
def test_plain_torchrun_can_launch_twice(tmp_path):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    Command(*TORCHRUN.split(), *flags, PROBE, tmp_path, "--times=2").succeeds()
    assert_right(tmp_path, [socket.gethostname()] * 2)


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_stock_machine_flags(tmp_path, scheme):
    file = tmp_path / "address"
    url = f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"file://{file}"

    def machine(rank):
        flags = ["--num-machines=2", f"--machine-rank={rank}", f"--dist-url={url}"]
        return Forked(PYTHON, PROBE, tmp_path / "ranks", *flags)

    first = machine(0)
    if scheme == "file":
        first.until(file.exists)
        assert file.stat().st_mode & 0o077 == 0
    machine(1).succeeds()
    first.succeeds()
    found = json.loads((tmp_path / "ranks" / "1.json").read_text())
    assert (found["world_size"], found["local"], found["node"]) == (2, [0, 1], [1, 2])
    assert not file.exists()


def test_starts_despite_a_silent_listener_and_stray_connections(tmp_path):
    steps = [step_of(rank, 2, os.getpid()) for rank in range(2)]
    first_port, second_port, *_ = detect(steps[0]).ports

    def connect():
        try:
            return socket.create_connection(("127.0.0.1", second_port))
        except OSError:
            return None

    with socket.create_server(("127.0.0.1", first_port)):
        host = Forked(PYTHON, PROBE, tmp_path, env=steps[0])
        strays = [host.until(connect) for _ in range(4)]
        junk = [b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "hello", "token": "x"}\n', b"\xff" * 9999]
        for stray, text in zip(strays, junk, strict=False):
            stray.sendall(text)
        Forked(PYTHON, PROBE, tmp_path, env=steps[1]).succeeds()
        host.succeeds()
    assert_right(tmp_path, [socket.gethostname()] * 2)


@pytest.mark.long
def test_never_joins_another_restart_even_on_its_port(tmp_path):
    flags = [f"--port={free_port()}", "--startup-timeout=6"]
    old = Forked(PYTHON, PROBE, tmp_path, *flags, env=step_of(0, 2, 7))
    new = Forked(PYTHON, PROBE, tmp_path, *flags, env=step_of(1, 2, 7, SLURM_RESTART_COUNT="1"))
    old.fails("rank 1 (host unknown) never arrived")
    new.fails("rank 0 (", "never arrived")


def test_a_fixed_port_that_is_taken_is_an_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = Forked(PYTHON, PROBE, tmp_path, f"--port={port}", env=step_of(0, 2, 8))
        command.fails(f"cannot listen on port {port}", "d2dist.launch.port")


def test_a_wrong_interface_names_the_variable(tmp_path):
    good = Forked(PYTHON, PROBE, tmp_path, env=step_of(0, 2, os.getpid() + 1))
    env = step_of(1, 2, os.getpid() + 1, GLOO_SOCKET_IFNAME="none0")
    for command in (Forked(PYTHON, PROBE, tmp_path, env=env), good):
        command.fails("rank 1 (", "GLOO_SOCKET_IFNAME")
    wait_until(lambda: not good.descendants())


def test_a_timeout_must_be_a_timedelta():
    with pytest.raises(ValueError, match="timeout must be a timedelta above 0, but it is 30"):
        d2dist.launch(print, timeout=30)
    with pytest.raises(ValueError, match="startup_timeout"):
        d2dist.launch(print, startup_timeout=timedelta(0))


LOADING = """
import multiprocessing.util, torch, d2dist
{before}
def load():
    print(*(each.item() for each in torch.utils.data.DataLoader(range(3), num_workers=2)))
d2dist.launch(load, device="cpu")
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "before",
    [
        pytest.param("", marks=pytest.mark.smoke),
        "multiprocessing.util.get_temp_dir()",
        "torch.multiprocessing.set_sharing_strategy('file_system')",
    ],
)
def test_workers_load_under_a_long_tmpdir(tmp_path, before):
    (long := tmp_path / ("scratch" * 15)).mkdir()
    command = Command(PYTHON, "-c", LOADING.format(before=before), env={"TMPDIR": long})
    assert "0 1 2" in command.wait(120).succeeds().output
