"""The environment of a rank. It is set before the rank starts, as torch reads some on import."""

from collections.abc import Mapping

from finback.config import Options
from finback.engine.cluster import network


def rank_environment(
    inherited: Mapping[str, str], options: Options, host: str | None
) -> dict[str, str]:
    """The operator's variables outrank the defaults. `host` is this node's, if it has peers."""
    interface = network.interface_of(host) if host else "lo"
    defaults = {
        # On a CPU, threads that spin are several times slower once anything else wants a core.
        "OMP_WAIT_POLICY": "PASSIVE",
        "GLOO_SOCKET_IFNAME": interface,
        # Without the "=", NCCL takes a prefix, and eth1 would match eth10 too.
        "NCCL_SOCKET_IFNAME": f"={interface}",
        # NVLink SHARP takes GPU memory, and fails where the NVSwitch fabric is not set up for it.
        "NCCL_NVLS_ENABLE": "0",
        # For the same reasons. torch would set it up with symmetric memory, and no kernel uses it.
        "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
        # In torch 2.15, this keeps the NCCL back end that finback has run on. See `nccl_warning`.
        "TORCH_DIST_USE_NCCL2": "0",
    }
    kept = {name: value for name, value in inherited.items() if not name.endswith("_API_KEY")}
    environment = defaults | kept
    if options.enable_nccl_nvls:
        environment["NCCL_NVLS_ENABLE"] = "1"
    return environment
