"""Playing a module's scenarios in real processes, once for all the tests that ask."""

import contextlib
import datetime
import faulthandler
import gc
import itertools
import multiprocessing
import os
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist
from filelock import FileLock

import lightning_sp24.backends
from lightning_sp24 import Sparse24Warning

_SLOW_IMPORTS = ["tests.distributed.mesh_scenarios", "transformers.trainer", "deepspeed"]
_SLOW_IMPORTS += ["torch._inductor.compile_fx"]  # which DeepSpeed would import in each rank


class Results:
    def __init__(self, root, count):
        self.root, self.ranks = root, [{} for _ in range(count)]
        for rank, results in enumerate(self.ranks):
            for path in root.glob(f"rank{rank}-*.pt"):
                results.update(torch.load(path))

    def values(self, key):
        for rank in self.ranks:
            assert key in rank, f"A process died. See the logs in {self.root}."
            assert "error" not in rank[key], rank[key]["error"]
        return [rank[key]["value"] for rank in self.ranks]


def play_once(main, device, tmp_path_factory, count=2, most_shares=1, rounds=1):
    """Runs `main(folder, device, share, shares)` as each rank, a share of the scenarios on each set
    of free cores. With `rounds`, the shares instead follow each other.
    """
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = base / f"{main.__module__.rpartition('.')[2]}-{count}-{device}"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    shares = max(min(cores // 4, most_shares), rounds)
    with FileLock(f"{root}.lock"):  # one of xdist's workers plays for them all
        if not root.exists():
            root.mkdir()
            for together in [[it] for it in range(rounds)] if rounds > 1 else [range(shares)]:
                _launch(main, root, device, count, together, shares)
    return Results(root, count)


def _launch(main, root, device, count, together, shares):
    # Importing takes longer than the runs, so one process does it for all. CUDA forbids that.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with contextlib.ExitStack() as stack:
        processes = []
        for share, rank in itertools.product(together, range(count)):
            arguments = main, rank, count, root, device, share, shares
            processes.append(process := context.Process(target=_be_rank, args=arguments))
            process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join(timeout=600)


def _be_rank(main, rank, count, root, device, share, shares):
    log = os.open(root / f"rank{rank}-{share}.log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning gives each rank all the cores again
    os.environ |= {"WORLD_SIZE": str(count), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    os.environ |= {"RANK": str(rank), "GROUP_RANK": str(rank)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # unused: ranks meet in a file
    _join(root, device, share)
    main(root, device, share, shares)
    dist.destroy_process_group()


def _join(root, device, share):
    rank, backend = int(os.environ["RANK"]), "gloo"
    if device == "cuda":
        lightning_sp24.backends.FEWEST_OUTPUTS = 0  # as in conftest.py
        # NCCL lets ranks share one GPU only if it takes them for as many hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ |= {"NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}
        backend = "cpu:gloo,cuda:nccl"
    else:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # torch.load refuses the default, "cpu:0"
    dist.init_process_group(
        backend,
        f"file://{root}/store{share}",
        datetime.timedelta(seconds=60),
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=rank,
    )
    gc.freeze()  # as in conftest.py
    gc.set_threshold(50_000)


def play(root, share, scenarios):
    """Each is a key, a function and its arguments. What they give is left in `root`."""
    results = {}
    for key, function, arguments in scenarios:
        began = time.process_time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Sparse24Warning)
            try:
                results[key] = {"value": function(*arguments)}
            except Exception:
                results[key] = {"error": traceback.format_exc()}
        results[key]["warnings"] = " ".join(str(it.message) for it in caught)
        print(f"{key}: {time.process_time() - began:.1f} s of CPU time", flush=True)
        torch.save(results, root / f"rank{dist.get_rank()}-{share}.pt")
