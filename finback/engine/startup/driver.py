"""Why torch cannot use a machine's GPUs. It reports that as having none, so ask the driver."""

import ctypes
import warnings

import torch

# From NVIDIA's table of minor version compatibility, by CUDA's major version.
MIN_DRIVERS = {12: 525, 13: 580}
CUDA_ERROR_STUB_LIBRARY = 34
CUDA_ERROR_NO_DEVICE = 100  # also when CUDA_VISIBLE_DEVICES hides them all


def cuda_is_available() -> bool:
    with warnings.catch_warnings(action="ignore"):  # every rank would repeat torch's warning
        return torch.cuda.is_available()


def driver_fault() -> str | None:
    """None if torch can use the GPUs, or if there are none."""
    if cuda_is_available():
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = driver.cuInit(0)
    if status in (CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA: install a CUDA build"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver_major = version.value // 1000
    driver_minor = version.value % 1000 // 10
    torch_major = int(torch.version.cuda.partition(".")[0])
    if driver_major < torch_major:
        least = MIN_DRIVERS.get(torch_major)
        needed = f"driver {least} or newer" if least else f"a driver for CUDA {torch_major}"
        return (
            f"the NVIDIA driver supports CUDA {driver_major}.{driver_minor}, and torch is built "
            f"for {torch.version.cuda}: install {needed}, or a torch built for CUDA {driver_major}"
        )
    return (
        f"torch cannot start CUDA, for which the NVIDIA driver's status is {status}: "
        "check nvidia-smi, and on an NVSwitch machine the fabric manager"
    )
