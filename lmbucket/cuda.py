"""What MXNet's CUDA build needs before it loads, and which cards it can run on."""

import ctypes
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from lmbucket.errors import LmbucketError

OLDEST, NEWEST = (5, 0), (8, 9)  # compute capabilities; code for 8.6 runs on all later 8.x
_MAJOR, _MINOR = 75, 76  # the driver's numbers for these attributes
# From NVIDIA's wheels, each after those that it needs.
_LIBRARIES = (
    "cudart.so.11*",
    "nvToolsExt.so.1",
    "nvrtc.so.11*",
    "cublasLt.so.11",
    "cublas.so.11",
    "cufft.so.10",
    "curand.so.10",
    "cusparse.so.11",
    "cusolver.so.11",
    "nccl.so.2",
    "cudnn.so.8",
)


def preload_libraries() -> None:
    """Loads NVIDIA's libraries from pip's wheels, where the system's loader does not look.

    Any other install is left alone.
    """
    mxnet = find_spec("mxnet")
    nvidia = find_spec("nvidia")
    if not (mxnet and nvidia and any(Path(str(mxnet.origin)).parents[1].glob("mxnet_cu11*"))):
        return
    for name in _LIBRARIES:
        for folder in nvidia.submodule_search_locations or ():
            for path in Path(folder).glob(f"*/lib/lib{name}"):
                with suppress(OSError):  # MXNet then says which one it lacks
                    ctypes.CDLL(str(path))


def compute_capability(device: int) -> tuple[int, int] | None:
    """Returns the card's major and minor number, or None without that card or a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if driver.cuInit(0) != 0:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    for number, attribute in ((major, _MAJOR), (minor, _MINOR)):
        if driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device) != 0:
            return None
    return major.value, minor.value


def require_supported_card(device: int) -> None:
    capability = compute_capability(device)
    if capability is None:
        raise LmbucketError(
            f"ctx gpu:{device} is not available: there is no such NVIDIA card, or no driver for "
            "it; use --ctx cpu"
        )
    if not OLDEST <= capability <= NEWEST:
        raise LmbucketError(
            "gpu:{} has compute capability {}.{}, and MXNet's CUDA build runs on {}.{} to {}.{} "
            "alone; use --ctx cpu".format(device, *capability, *OLDEST, *NEWEST)
        )
