import contextlib
import socket

import pytest

import npurt
from npurt.bootstrap._launchers import _first_host, find_launch
from support import (
    NPURT,
    PYTHON,
    ROOT,
    assert_names,
    free_port,
    mpiexec,
    need_module,
    run,
    run_cleanly,
    started,
)

EXAMPLE = ROOT / "examples/sendrecv_overlap.py"
TORCHRUN = (PYTHON, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2")
TWICE = """
    for _ in range(2):
        with npurt.Communicator.from_env() as comm:
            total = comm.all_reduce(comm.device.full(1, comm.rank + 1)).numpy().item()
    print(f"{comm.rank} on {comm.device.index}: {total}\\n", end="")
"""


@pytest.mark.parametrize("launcher", ["npurt 2", "npurt 8", "mpiexec", "mpiexec over mpi", "torchrun"])
def test_the_send_recv_example_under_every_launcher(launcher):
    ranks, transport = 8 if "8" in launcher else 2, "mpi" if "over" in launcher else ""
    if launcher == "torchrun":
        need_module("torch")
        command = (*TORCHRUN, f"--master-port={free_port()}")
    else:
        command = mpiexec(ranks) if "mpiexec" in launcher else (*NPURT, "run", "-n", ranks)
    output = run(*command, EXAMPLE, NPURT_CPU_TRANSPORT=transport, PYTHONUNBUFFERED="").stdout
    assert "3 7 11 15 19\n" in output and output.count("total time") == ranks


def test_without_a_launcher_there_is_one_rank(script):
    assert run_cleanly(PYTHON, script(TWICE)) == "0 on 0: 1.0\n"


def test_from_env_can_be_called_again_under_npurt_run_and_mpiexec(script):
    for command in ((*NPURT, "run", "-n", 2), mpiexec(2)):
        assert sorted(run_cleanly(*command, script(TWICE)).splitlines()) == ["0 on 0: 3.0", "1 on 1: 3.0"]


def test_torchruns_stale_keys_do_not_mislead_a_restart(script):
    need_module("torch")
    program = script(TWICE + '    sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and comm.rank)')
    assert run(*TORCHRUN, f"--master-port={free_port()}", "--max-restarts=1", program).stdout.count("1 on 1: 3.0") == 2


@pytest.mark.parametrize(
    ("rank", "variables"),
    [
        ("RANK", {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}),
        ("RANK_ID", {"RANK_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}),
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}),
    ],
)
def test_plain_variables_and_srun_despite_stray_connections(script, rank, variables):
    port, program = free_port(), script(TWICE)
    with (
        started(PYTHON, program, **{rank: 0}, **variables, MASTER_PORT=port) as first,
        contextlib.ExitStack() as strays,
    ):
        for data in (b"", b"GET / HTTP/1.0\r\n\r\n", b"np"):
            while (stray := strays.enter_context(socket.socket())).connect_ex(("127.0.0.1", port)):
                stray.close()
                with pytest.raises(Exception, match="timed out"):
                    first.wait(0.05)
            stray.sendall(data)
        assert run_cleanly(PYTHON, program, **{rank: 1}, **variables, MASTER_PORT=port) == "1 on 1: 3.0\n"
        assert first.communicate() == ("0 on 0: 3.0\n", "")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1, 0, False)),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),1", (3, 7, 1, True)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, 1, True)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 LOCAL_RANK=7", (1, 2, 1, False)),
        ("RANK_ID=9 RANK_SIZE=16 DEVICE_ID=1", (9, 16, 1, False)),
        ("RANK_ID=1 RANK_SIZE=2 WORLD_SIZE=2", (1, 2, None, False)),
        ("RANK_ID=0 DEVICE_ID=3", (0, 1, 3, False)),
        ("RANK_SIZE=1 DEVICE_ID=living-room", (0, 1, 0, False)),
        ("RANK_ID=x RANK_SIZE=8 DEVICE_ID=0 RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", (1, 2, 1, False)),
        ("RANK_ID=0 RANK_SIZE=8 DEVICE_ID=0 PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1", (1, 2, 1, False)),
        ("RANK_ID=0 RANK_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=1", (1, 2, 1, False)),
        ("RANK_ID=9 RANK_SIZE=16 DEVICE_ID=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (9, 16, 1, False)),
    ],
)
def test_all_values_come_from_the_innermost_launcher(monkeypatch, variables, expected):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert find_launch()[1:] == expected
    assert _first_host("rack[2,4]-node[07-09,12],other") == "rack2-node07"


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ("RANK=1", "WORLD_SIZE"),
        ("RANK=2 WORLD_SIZE=2", "RANK='2'"),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR"),
        ("RANK_ID=1", "only one of RANK_ID and RANK_SIZE"),
        ("RANK_SIZE=8 DEVICE_ID=1", "only one of RANK_ID and RANK_SIZE"),
        ("RANK_ID=2 RANK_SIZE=2", "RANK_ID='2'"),
        ("RANK_ID=0 RANK_SIZE=2 DEVICE_ID=npu0", "DEVICE_ID='npu0'"),
        ("RANK_ID=0 RANK_SIZE=2 RANK_TABLE_FILE=t.json", "without MASTER_ADDR and MASTER_PORT .* RANK_TABLE_FILE"),
        (
            "RANK_ID=1 RANK_SIZE=2 MASTER_ADDR=127.0.0.1",
            "rank 1 of 2 by RANK_ID and RANK_SIZE, but without MASTER_PORT",
        ),
    ],
)
def test_incomplete_variables_are_explained(npurt_runtime, monkeypatch, variables, text):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(npurt.ConfigError, match=text):
        npurt.Communicator.from_env()


def test_hosts_without_mpiexec_are_told_what_to_do(script):
    variables = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    with started(PYTHON, program := script(TWICE), RANK=0, **variables) as first:
        assert_names(run(PYTHON, program, status=1, RANK=1, **variables).stderr, "CommError", "mpiexec")
        assert_names(first.communicate()[1], "CommError", "mpiexec")


def test_a_crash_under_mpiexec_waits_for_no_peer(script):
    program = script("\ntime.sleep(600) if npurt.Communicator.from_env().rank else 1 / 0")
    result = run(*mpiexec(2), program, status=None)
    assert result.returncode and "ZeroDivisionError" in result.stderr
