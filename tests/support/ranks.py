"""Two gloo processes on loopback, which run the functions that tests send them."""

import datetime
import functools
import importlib
import inspect
import multiprocessing.connection
import os
import pkgutil
import traceback

import pytest
import torch
import torch.distributed as dist

SIZE = 2
PATIENCE = datetime.timedelta(minutes=5)
# These take seconds to import, so one process does it and the ranks are forked from that. A missing one is passed over.
SHARED_IMPORTS = ["tests.conftest", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]


def _serve(rank, store, connection):
    torch.set_num_threads(1)
    importlib.import_module("tests.conftest")  # which sets up Triton's interpreter
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, SIZE, rank)
    while True:
        name, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            pkgutil.resolve_name(name).__wrapped__(**arguments)
        except pytest.skip.Exception as skip:
            connection.send(("skip", skip.msg))
        except BaseException:
            connection.send(("fail", f"on rank {rank}:\n{traceback.format_exc()}"))
        else:
            connection.send(None)


class Ranks:
    """Starts them at the first call, and again after a failure, which may leave one waiting in a collective."""

    def __init__(self, directories):
        self.directories, self.processes, self.connections = directories, [], []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SHARED_IMPORTS)
        store = str(self.directories.mktemp("ranks") / "store")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # two ranks cannot share one GPU
            patch.setenv("TRITON_INTERPRET", "1")
            for rank in range(SIZE):
                ours, theirs = context.Pipe()
                self.connections.append(ours)
                self.processes.append(context.Process(target=_serve, args=(rank, store, theirs), daemon=True))
                self.processes[-1].start()
                theirs.close()

    def run(self, name, arguments):
        if not self.processes:
            self.start()
        try:
            for connection in self.connections:
                connection.send((name, arguments))
            waiting = set(self.connections)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE.total_seconds())
                assert ready, "the ranks gave no answer"
                for connection in ready:
                    match connection.recv():
                        case "skip", reason:
                            pytest.skip(reason)
                        case "fail", trace:
                            pytest.fail(trace, pytrace=False)
                    waiting.remove(connection)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []


def on_ranks(test):
    """Runs a test's body on every rank. Its parameters must pickle."""

    @functools.wraps(test)
    def send(ranks, **arguments):
        ranks.run(f"{test.__module__}:{test.__name__}", arguments)

    send.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("ranks", *inspect.signature(test).parameters)
    )
    return send
