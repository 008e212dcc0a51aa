"""How a simulated process starts and ends: imports, refusals, children and the exit status.

Importing torch takes seconds, so most programs here run in forks of one process that has done so.
"""

import json
from pathlib import Path
from textwrap import dedent

import pytest

from support import NPURT, PYTHON, free_port, need_module, run, run_cleanly, started

SIMULATE = (*NPURT, "simulate")
FORK_EACH = """
import gc, json, os, sys, torch
torch.ones(2, device="meta") + 1  # this imports much, which each fork would otherwise do
gc.freeze()
statuses = {}
for name, source in json.load(sys.stdin).items():
    if not (child := os.fork()):
        os.dup2(os.open(f"{name}.out", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT), 2)
        exec(compile(source, f"{name}.py", "exec"))
        break
    statuses[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
else:
    print(json.dumps(statuses))
"""
BUSY = """
    x = torch.ones(256, 256, device="npu")
    for _ in range(400):
        x = x @ x
"""
BAD_INDEX = "torch.ones(2, device='npu')[torch.tensor([5], device='npu')]"
DEFERRED = "torch._C.Stream.synchronize.__wrapped__(torch.Stream(stream_id=999, device_index=0, device_type=20))"
"""An error in a call from torch's C++ to the device guard, without the wrapper that would raise it at once."""
STARTS = {
    "other_header": """
        import pathlib
        read = pathlib.Path.read_text
        pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace("bool queryEvent(", "int queryEvent(")
        import torch_npu
    """,
    "no_header": "torch.__file__ = '/nowhere/torch/__init__.py'; import torch_npu",
    "failed_test": "torch._C._accelerator_getDeviceIndex = lambda: 0; import torch_npu",
    "no_hooks": "del torch._C._acc; import torch_npu",
    "no_cffi": "sys.modules['cffi'] = None; import torch_npu",
    "untested": "torch.__version__ = '2.99.0'; import torch_npu, torch_npu.npu; print(torch.ones(1).npu().item())",
    "other_driver": "os.environ['NPURT_DRIVER'] = 'acl'; import torch_npu; torch.ones(1).npu()",
}
ENDINGS = {
    "busy": BUSY,
    "busy_and_raised": f"{BUSY}\n    raise KeyError('mine')",
    "busy_and_interrupted": f"{BUSY}\n    import signal; signal.raise_signal(signal.SIGINT)",
    "lost": f"file = open('kept.txt', 'w'); file.write('kept'); {BAD_INDEX}",
    "caught": f"import contextlib, npurt\nwith contextlib.suppress(npurt.KernelError): {BAD_INDEX}.tolist()",
    "deferred": DEFERRED,
    "deferred_in_a_thread": f"import threading; threading.Thread(target=lambda: {DEFERRED}).start()",
    "lost_in_a_forked_worker": f"""
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=lambda: {BAD_INDEX})
        worker.start(), worker.join(), print(worker.exitcode)
    """,
}


def fork_each(folder, programs, **variables):
    """Return a function that gives a program's exit status, output and errors by its name."""
    need_module("torch")
    sources = json.dumps({name: dedent(source) for name, source in programs.items()})
    output = run(*SIMULATE, "python", "-c", FORK_EACH, stdin=sources, cwd=folder, OMP_NUM_THREADS=1, **variables).stdout
    return lambda name: (json.loads(output)[name], *(Path(folder, name + end).read_text() for end in (".out", ".err")))


def test_an_unfit_process_is_refused_and_an_untested_torch_is_warned_of(tmp_path):
    start_of = fork_each(tmp_path, STARTS, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    for name, reason in {
        "other_header": "its device guard's queryEvent is",
        "no_header": "its device guard cannot be found",
        "failed_test": "failed the start-up test",
        "no_hooks": "it lacks torch._C._acc",
        "no_cffi": "has no cffi",
    }.items():
        status, _, errors = start_of(name)
        assert status == 1 and errors.startswith("npurt simulate: ") and errors.count("\n") == 1, errors
        assert reason in errors and "install" in errors
    status, output, errors = start_of("untested")
    assert (status, output) == (0, "1.0\n") and errors.count("ConfigWarning:") == 1 and "this is 2.99.0" in errors
    status, _, errors = start_of("other_driver")
    assert status == 1 and "only on the cpu driver" in errors


def test_exit_is_clean_with_kernels_running_and_fails_for_a_lost_error(tmp_path):
    end_of = fork_each(tmp_path, ENDINGS)
    assert end_of("busy") == end_of("caught") == (0, "", "")
    for name, expected, last in (("busy_and_raised", 1, "KeyError: 'mine'"), ("busy_and_interrupted", -2, "Interrupt")):
        status, _, errors = end_of(name)
        assert status == expected and errors.endswith(f"{last}\n"), errors
    for name, cause in (("lost", "lost.py:1"), ("deferred", "id 999"), ("deferred_in_a_thread", "id 999")):
        status, _, errors = end_of(name)
        assert status == 1 and errors.count("an error that nobody waited for") == 1 and cause in errors, errors
    assert (tmp_path / "kept.txt").read_text() == "kept"
    assert end_of("lost_in_a_forked_worker")[:2] == (0, "1\n")


@pytest.mark.parametrize("imports", ["torch", "torch_npu, torch"])
def test_either_import_works_beside_a_real_install(tmp_path, imports):
    need_module("torch")
    (metadata := tmp_path / "torch_npu-9.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-npu\nVersion: 9.0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    program = f"""
        import importlib.metadata, {imports}
        assert "torch_npu" in importlib.metadata.packages_distributions()["torch_npu"]
        print(importlib.metadata.version("torch_npu"), importlib.metadata.version("torch-npu"), torch.ones(1).npu())
    """
    output = run_cleanly(*SIMULATE, "python", "-c", dedent(program), PYTHONPATH=tmp_path)
    assert output == "2.13.0 2.13.0 tensor([1.], device='npu:0')\n"


def test_another_process_has_plain_torch():
    need_module("torch")
    program = "import npurt.cli, importlib.util as u, torch; print(u.find_spec('torch_npu'), hasattr(torch, 'npu'))"
    assert run_cleanly(PYTHON, "-c", program) == "None False\n"


def test_torchruns_workers_inherit_the_simulator_and_keep_gloo(tmp_path):
    need_module("torch")
    program = """
        import os, torch, torch.distributed as dist
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo")
        total = torch.tensor([torch.npu.current_device() + 1], device="npu").cpu()
        dist.all_reduce(total)
        dist.barrier()
        print(f"{total.item()}\\n", end="")
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(dedent(program))
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    result = run(*SIMULATE, "torchrun", *options, "train.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    assert result.stdout == "3\n3\n"


def test_one_rank_of_a_large_job_runs_ddp_a_mesh_and_gloo_alone(script):
    need_module("torch")
    program = script("""
        import os, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl")
        mesh = dist.init_device_mesh("npu", (64, 8), mesh_dim_names=("replicate", "shard"))
        for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
            model = wrap(torch.nn.Linear(1024, 1024, device="npu"))
            for _ in range(3):
                model(torch.ones(2, 1024, device="npu")).sum().backward()
        host = dist.new_group(backend="gloo")
        for device, group in (("npu", None), ("cpu", host)):
            dist.all_reduce(x := torch.ones(1, device=device), group=group)
            dist.all_gather_object(names := [None] * 512, "me", group)
            dist.barrier(group)
            print(dist.get_rank(), x.device, x.item(), set(names))
        dist.destroy_process_group()
    """)
    result = run(*SIMULATE, "--dry", "-n", 512, "--only-rank", 301, program)
    assert result.stdout == "301 npu:5 512.0 {'me'}\n301 cpu 512.0 {'me'}\n"
    assert "(rank 301): it fits" in result.stderr and "Warning" not in result.stderr


def test_ddp_runs_on_two_torchrun_nodes(tmp_path):
    need_module("torch")
    (program := tmp_path / "train.py").write_text(
        """import torch, torch.distributed as dist
dist.init_process_group("hccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
model(torch.full((1,), 2.0 + 2 * dist.get_rank(), device="npu")).backward()
print(model.module.weight.grad.item(), model.module.weight.device)
dist.destroy_process_group()"""
    )
    node = (*NPURT, "simulate", "torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    with started(*node, "--node-rank=1", program) as second:
        try:
            outputs = run(*node, "--node-rank=0", program).stdout, second.communicate()[0]
        finally:  # torchrun passes this signal on to its rank
            second.terminate()
    assert outputs == ("3.0 npu:0\n",) * 2
