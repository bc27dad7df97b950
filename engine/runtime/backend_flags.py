"""Process-wide settings that make a device fast without changing what it computes."""

import ctypes
import gc
import platform
import warnings

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        # cuDNN would otherwise round fp32 convs to TF32.
        torch.backends.cudnn.allow_tf32 = False
        # The compiler's advice does not apply: routers are exact on purpose, and their softmax is tiny.
        warnings.filterwarnings("ignore", r"TensorFloat32 tensor cores|\s*Online softmax is disabled")
        return
    _keep_freed_memory()
    _prefer_onednn()


def _keep_freed_memory() -> None:
    """glibc maps each large tensor anew and unmaps it when freed, so every step would fault its pages in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    """Returns what a finished run has freed, which the allocators would keep for the next step."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _prefer_onednn() -> None:
    """On AMD, MKL's fp32 matmul leaves AVX-512 unused, and oneDNN's is twice as fast.

    The one switch that sends fp32 matmuls to oneDNN also permits it to round to bf16, which it does
    only on hardware with AMX. So the switch stays on only where a product proves to be exact.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_amx_tile_supported():
        return
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    # 1 + 2**-15 fits neither bf16 nor TF32, and 256 of them add up exactly in fp32.
    x = torch.full((256, 256), 1 + 2**-15)
    if torch.equal(x @ torch.ones(256, 256), x * 256):
        # The CPU's flash attention would set oneDNN up anew for each tiny block. This flag covers it too.
        torch.backends.cuda.enable_flash_sdp(False)
    else:
        matmul.fp32_precision = before
