"""What start-up makes of a machine: its driver, its memory, its CUDA and its folders."""

import ctypes
import errno
import importlib.util
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from finback.config import PAGE, Options, StartupError
from finback.config.roofline import GIB
from finback.engine import worker
from finback.engine.cluster.launcher import Ranks
from finback.engine.startup import host_memory
from finback.engine.startup.defaults import choose_device, choose_dtype
from finback.engine.startup.start import start_rank
from finback.kernels import device
from finback.kernels.gemm import tiling
from finback.tools import check_env, run
from finback.weights import formats
from tests.checkpoints import CONFIGS
from tests.offline import start_runner
from tests.packers import AWQ

AWQ_IN_FLOAT16 = {"torch_dtype": "float16", "quantization_config": AWQ}


@pytest.fixture
def unusable_driver(monkeypatch):
    """Installs a driver for which torch says that CUDA is not available."""

    def install(torch_cuda, driver_cuda, status=0):
        def get_version(pointer):
            pointer._obj.value = driver_cuda

        library = SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=get_version)
        monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)

    return install


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "status", "cause"),
    [
        ("13.0", 12040, 0, "CUDA 12.4, and torch is built for 13.0: install driver 580 or newer"),
        ("12.8", 11080, 0, "install driver 525 or newer"),
        ("14.0", 13020, 0, "install a driver for CUDA 14"),
        (None, 13000, 0, "built without CUDA"),
        ("13.2", 13000, 802, "status is 802.*fabric manager"),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused(
    unusable_driver, torch_cuda, driver_cuda, status, cause
):
    unusable_driver(torch_cuda, driver_cuda, status)
    for asked in (None, "cuda"):
        with pytest.raises(StartupError, match=f"{cause}.*--device cpu") as refusal:
            choose_device(Options("m", tp_size=8, device=asked), 0)
    assert choose_device(Options("m", device="cpu"), 0).type == "cpu"
    (warning,) = check_env.gpu_faults([], "550.54")
    assert warning.startswith(str(refusal.value).partition(". To serve")[0])


def test_an_old_driver_whose_gpus_are_hidden_leaves_the_cpu(unusable_driver):
    unusable_driver("13.0", 12040, status=100)
    assert choose_device(Options("m"), 0).type == "cpu"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mount(memberships, limits):
        for name, limit in limits.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{limit}\n")
        (tmp_path / "memberships").write_text(memberships)
        monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "memberships")
        monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)

    return mount


@pytest.mark.parametrize(
    ("memberships", "limits"),
    [
        ("0::/\n", {"memory.max": GIB}),
        ("0::/pod/app\n", {"pod/memory.max": GIB, "pod/app/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1\n0::/\n", {"memory/memory.limit_in_bytes": GIB}),
        (
            "4:memory:/job\n",
            {"memory/memory.limit_in_bytes": 2**63, "memory/job/memory.limit_in_bytes": GIB},
        ),
    ],
    ids=["v2 container", "v2 parent", "v1 container", "v1 host"],
)
def test_the_least_limit_of_the_cgroups_is_the_memory(cgroups, memberships, limits):
    cgroups(memberships, limits)
    assert host_memory.host_memory() == GIB


def test_weights_that_a_cpu_has_no_room_for_are_refused_unread(cgroups):
    cgroups("0::/\n", {"memory.max": 2 * GIB})
    with pytest.raises(StartupError, match=r"need 30\.2 GiB.*allows 2\.0.*--dtype bfloat16"):
        start_runner(CONFIGS / "Meta-Llama-3-8B", device="cpu")


@pytest.mark.parametrize(("limit", "fraction"), [(GIB, None), (GIB // 2, 0.9)])
def test_a_cpus_pool_stays_within_the_cgroup(cgroups, checkpoint, limit, fraction):
    cgroups("0::/\n", {"memory.max": limit})
    runner = start_runner(checkpoint("llama-3"), device="cpu", mem_fraction_static=fraction)
    assert runner.limits.max_length > PAGE
    assert runner.cache.nbytes <= limit * (fraction or 0.25)
    assert runner.cache.nbytes + host_memory.PROCESS_BYTES < limit


@pytest.mark.parametrize(
    ("cuda", "takes_blocks"), [("12.8", False), ("12.9", True), ("13.0", True)]
)
def test_block_fp8_goes_to_cublas_only_from_cuda_12_9(monkeypatch, cuda, takes_blocks):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(device, "card", lambda: device.GpuInfo(90, 132, 232_448))
    fresh = importlib.util.module_from_spec(tiling.__spec__)
    tiling.__spec__.loader.exec_module(fresh)

    def goes_to_cublas(stored):
        with torch.device("meta"):
            weight = stored.allocate([4096], 4096, torch.empty)
            return fresh.choose_dense(1024, torch.bfloat16, weight, gated=False) == "cublas"

    assert goes_to_cublas(formats.Fp8Blocks()) == takes_blocks
    assert goes_to_cublas(formats.Fp8Rows())


@pytest.mark.parametrize(
    ("name", "warns"), [("ProcessGroupNCCL", False), ("ProcessGroupNCCL2", True)]
)
def test_a_torch_without_the_older_nccl_back_end_is_warned_of(monkeypatch, name, warns):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", type(name, (), {}), raising=False)
    faults = check_env.gpu_faults([SimpleNamespace(name="H100", major=9)] * 2, "580.65")
    assert any("only its new NCCL back end" in fault for fault in faults) == warns


def test_an_unwritable_temporary_folder_is_one_line(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", "file")
    with pytest.raises(StartupError, match=r"^cannot make a temporary folder \(.*set TMPDIR"):
        Ranks(Options(str(CONFIGS / "Llama-3.2-1B")))


def test_an_unwritable_kernel_cache_is_one_line(caplog):
    error = OSError(errno.EROFS, "Read-only file system", "/kernels/1")
    assert worker._report(3, error) == "rank 3 cannot use /kernels/1: Read-only file system"
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "config", "asked", "chosen"),
    [
        ("DeepSeek-V2", {}, "float16", torch.bfloat16),
        ("DeepSeek-V2", {"torch_dtype": "float32"}, "auto", torch.bfloat16),
        ("DeepSeek-V3", AWQ_IN_FLOAT16, "auto", torch.bfloat16),
        ("DeepSeek-V3", {}, "float32", torch.float32),
        ("Qwen2-72B-Instruct-AWQ", {}, "auto", torch.float16),
        ("Meta-Llama-3-8B", {}, "float16", torch.float16),
    ],
)
def test_deepseek_never_gets_float16(model, config, asked, chosen):
    options = Options(str(CONFIGS / model), json_model_override_args=config, dtype=asked)
    assert choose_dtype(options, options.model_config(), on_gpu=True) == chosen


def test_only_the_first_rank_says_that_float16_was_not_used(checkpoint, caplog):
    options = Options(str(checkpoint("v2-lite")), device="cpu", max_total_tokens=256)
    for process in range(2):
        runner = start_rank(replace(options, dtype="float16", dp_size=2), process)
        assert runner.dtype == torch.bfloat16
    assert caplog.text.count("--dtype float16: using bfloat16") == 1


def test_plan_names_the_type_that_deepseek_is_served_in(capsys):
    run("plan", ["--model-path", str(CONFIGS / "DeepSeek-V2-Lite"), "--dtype", "float16"])
    printed = capsys.readouterr()
    assert "deepseek_v2 in bfloat16" in printed.out
    assert "using bfloat16" in printed.err


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/\n",
            {
                "memory.max": GIB,
                "memory.current": GIB - 100,
                "memory.stat": "anon 5\nshmem 7\nactive_file 20\ninactive_file 3",
            },
        ),
        (
            "4:memory:/\n",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": GIB - 100,
                "memory/memory.stat": "active_file 1\ntotal_active_file 20\ntotal_inactive_file 3",
            },
        ),
    ],
)
def test_a_cgroups_page_cache_counts_as_free(cgroups, memberships, files):
    cgroups(memberships, files)
    assert host_memory.free_host_memory() == 123
