import atexit
import gc
import os
from contextlib import suppress

import pytest
import torch

GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if GPU else "1")  # before Triton is imported
INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
# Inductor would start a pool of compilers in each worker, and a process to try each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
gc.set_threshold(50_000)  # by default, collecting among torch's objects takes a tenth of the time
atexit.register(gc.unfreeze)  # see `old_objects_frozen`: Dynamo prints errors if its objects outlive its modules

import torch_nvops as nv  # noqa: E402
from torch_nvops._backends.triton import launch as triton_launch  # noqa: E402
from torch_nvops._caching import forget_plans  # noqa: E402

from .support import gpu_sample  # noqa: E402
from .support.ranks import Ranks  # noqa: E402

if INTERPRETED:
    from .support import interpreter

    interpreter.mend()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

with suppress(ImportError):  # the tests that need it are then skipped
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not GPU, reason=gpu_sample.NEEDS_A_GPU)
TRITON_DEVICE = torch.device("cuda" if GPU else "cpu")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for test in gpu_sample.sample_of(items):
        test.add_marker("gpu_sample")


@pytest.fixture(scope="module", autouse=True)
def old_objects_frozen():
    """Some tests collect garbage, and each pass over all that was imported and cached before would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    yield (started := Ranks(tmp_path_factory))
    started.stop()


@pytest.fixture(autouse=True)
def seeded():
    (torch if GPU else torch.default_generator).manual_seed(0)  # torch's records a stack for each absent device


@pytest.fixture(params=["eager", "triton"])
def device(request):
    """Forces each back end in turn, and gives the device to use with it."""
    with nv.backend(request.param):
        yield TRITON_DEVICE if request.param == "triton" else torch.device("cpu")


@pytest.fixture
def triton_device():
    with nv.backend("triton"):
        yield TRITON_DEVICE


@pytest.fixture
def few_blocks(monkeypatch):
    """For many elements: the interpreter's time goes by the number of blocks, hardly by their size."""
    if INTERPRETED:
        monkeypatch.setattr("torch_nvops._backends.triton.pointwise.TUNING.warps", 64)
        monkeypatch.setattr("torch_nvops._backends.triton.blocks.TUNING.small_bytes", 2**20)
    forget_plans()  # they hold the size of their blocks
    yield
    forget_plans()


_logs = []


def _recorded(load):
    def load_recorded(kernel, device):
        launch = load(kernel, device)

        def launch_recorded(*arguments):
            for log in _logs:
                log.append(kernel)
            launch(*arguments)

        return launch_recorded

    return load_recorded


triton_launch.load = _recorded(triton_launch.load)  # before any back end imports it


@pytest.fixture
def launches(triton_device):
    """Forces Triton, and lists the `Kernel` of each launch made during the test."""
    _logs.append(log := [])
    yield log
    _logs.pop()
