"""The transport over Gloo. The checks that need ranks are in `gloo_job.py`."""

import signal
import sys
from pathlib import Path

import pytest

import npurt
from support import PYTHON, ROOT, assert_names, free_port, need_module, run, run_cleanly, started

JOB = Path(__file__).with_name("gloo_job.py")
VARIABLES = {"PYTHONPATH": ROOT / "tests", "OMP_NUM_THREADS": 1}


def test_two_torchrun_nodes_compute_and_report_faults_as_one_host_does():
    need_module("torch")
    torchrun = (PYTHON, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1")
    torchrun += (f"--master-port={free_port()}",)
    variables = VARIABLES | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}  # for torch's own group
    with (
        started(*torchrun, "--node-rank=0", "--nproc-per-node=2", JOB, "check_two_nodes", **variables) as first,
        started(*torchrun, "--node-rank=1", "--nproc-per-node=1", JOB, "check_two_nodes", **variables) as second,
    ):
        try:
            outputs, errors = zip(first.communicate(), second.communicate(), strict=True)
        finally:  # torchrun passes this signal on to its ranks
            first.terminate()
            second.terminate()
    assert (first.returncode, second.returncode) == (0, 0), "\n".join(errors)
    assert sorted("".join(outputs).splitlines()) == [f"rank {rank} passed, leaving []" for rank in range(3)]


def test_bad_joins_and_a_killed_rank_are_named_and_the_survivor_exits_cleanly():
    need_module("torch")
    variables = VARIABLES | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    variables["NPURT_CPU_TRANSPORT"] = "gloo"
    with started(PYTHON, JOB, "check_chosen_transport", RANK=1, **variables) as victim:
        assert run_cleanly(PYTHON, JOB, "check_chosen_transport", RANK=0, **variables) == "rank 0 passed, leaving []\n"
        assert victim.wait() == -signal.SIGKILL


def test_only_choosing_gloo_needs_torch(script):
    program = script("""
        sys.modules["torch"] = None
        npurt.Communicator.from_env().barrier()
    """)
    run_cleanly(PYTHON, program)
    assert_names(run(PYTHON, program, status=1, NPURT_CPU_TRANSPORT="gloo").stderr, "Gloo", "pip install torch")


@pytest.mark.parametrize(
    ("master", "interface", "expected"),
    [
        ("", "", "127.0.0.1"),
        ("localhost", "absent0", "127.0.0.1"),
        ("[::1]", "", "::1"),
        ("2130706433", "", "127.0.0.1"),
        ("node0", "lo,absent0", "127.0.0.1"),
        ("node0", "absent0", None),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells an interface's address")
def test_the_address_to_listen_on_follows_the_job(monkeypatch, master, interface, expected):
    need_module("torch")
    from npurt_cpu.transport.gloo._network import own_host

    monkeypatch.setenv("MASTER_ADDR", master)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    if expected is None:
        with pytest.raises(npurt.ConfigError, match="GLOO_SOCKET_IFNAME='absent0' gives Gloo no address"):
            own_host()
    else:
        assert own_host() == expected
