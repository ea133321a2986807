"""Versions, GPUs, topology and limits, whatever would stop finback, and the all-reduce's speed."""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from finback import __version__
from finback.config.roofline import GIB


def _output(*command: str) -> str | None:
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=20
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _requirements(extra: str = "") -> list[Requirement]:
    """What installing finback with this extra needs. A tree that is not installed lists none."""
    try:
        listed = [Requirement(line) for line in metadata.requires("finback") or []]
    except metadata.PackageNotFoundError:
        return []
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def _packages() -> list[str]:
    """Those that finback can use, other than for its own tests."""
    extras = metadata.metadata("finback").get_all("Provides-Extra") if _version("finback") else None
    used = ["", *(extra for extra in extras or [] if extra != "test")]
    return sorted({each.name for extra in used for each in _requirements(extra)})


def _gpus() -> list[Any]:
    try:
        import torch

        from finback.engine.startup.driver import cuda_is_available
    except ImportError:
        return []
    count = torch.cuda.device_count() if cuda_is_available() else 0
    return [torch.cuda.get_device_properties(index) for index in range(count)]


def _shared_memory() -> float:
    return shutil.disk_usage("/dev/shm").total / GIB if Path("/dev/shm").is_dir() else 0


def _facts(gpus: list[Any], driver: str | None) -> Iterator[tuple[str, object]]:
    yield "Python", sys.version.replace("\n", " ")
    yield "CUDA available", bool(gpus)
    for index, gpu in enumerate(gpus):
        yield f"GPU {index}", f"{gpu.name}, {gpu.total_memory / GIB:.1f} GiB"
        yield f"GPU {index} Compute Capability", f"{gpu.major}.{gpu.minor}"
    yield "CUDA_HOME", os.environ.get("CUDA_HOME")
    yield "NVCC", next(iter(re.findall(r"Cuda compilation.*", _output("nvcc", "-V") or "")), None)
    yield "CUDA Driver Version", driver
    yield "PyTorch", _version("torch")
    yield "finback", __version__
    yield from ((name, _version(name) or "not installed") for name in _packages())
    if topology := _output("nvidia-smi", "topo", "-m"):
        yield "NVIDIA Topology", "\n" + topology
    yield "Shared memory", f"{_shared_memory():.1f} GiB"
    yield "ulimit soft", resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def software_faults() -> Iterator[str]:
    if not _version("finback"):
        yield "finback is not installed, so its dependencies were not checked"
    for needed in _requirements():
        version = _version(needed.name)
        if not version:
            yield f"{needed.name} is not installed"
        elif not needed.specifier.contains(version, prereleases=True):
            yield f"{needed.name} is {version}, and finback needs {needed.specifier}"
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) in range(8192):
        yield f"the hard limit of {files} open files is too low for a full batch of connections"


def _why_no_gpus(driver: str | None) -> str:
    try:
        from finback.engine.startup.driver import driver_fault
    except ImportError as error:
        return f"torch cannot be imported: {error}"
    if fault := driver_fault():
        return f"{fault}. Until then finback starts only with --device cpu"
    seen = f"CUDA sees none of the GPUs of driver {driver}" if driver else "there is no GPU"
    return f"{seen}: finback will run on the CPU, slowly"


def gpu_faults(gpus: list[Any], driver: str | None) -> Iterator[str]:
    if not gpus:
        yield _why_no_gpus(driver)
        return
    yield from (f"{gpu.name} is older than the A100's generation" for gpu in gpus if gpu.major < 8)
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        yield "Triton needs a C compiler: install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Triton needs Python's headers: install python3-dev"
    cache = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton"))
    nearest = next(path for path in (cache, *cache.absolute().parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        yield f"compiled kernels cannot be written to {cache}: set TRITON_CACHE_DIR"
    if len(gpus) > 1 and _shared_memory() < 1:
        yield "NCCL needs more shared memory: give Docker --shm-size 16g"
    if len(gpus) > 1:
        from finback.distributed.groups import nccl_warning

        if warning := nccl_warning():
            yield warning


def _all_reduce_report(gpus: int) -> str:
    try:
        from finback.tools.check_all_reduce import all_reduce_report
    except ImportError as error:
        return f"Warning: the all-reduce cannot be checked: {error}"
    return all_reduce_report(gpus)


def main(arguments: list[str] | None) -> None:
    argparse.ArgumentParser("finback check_env", description=__doc__).parse_args(arguments)
    gpus = _gpus()
    drivers = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    driver = drivers and drivers.split()[0]
    for name, value in _facts(gpus, driver):
        print(f"{name}: {value}")
    for fault in (*software_faults(), *gpu_faults(gpus, driver)):
        print(f"Warning: {fault}")
    if len(gpus) > 1:
        sys.stdout.flush()  # the check takes a while
        print(_all_reduce_report(len(gpus)))
