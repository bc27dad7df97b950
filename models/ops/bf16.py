"""bf16 matmuls on a CPU with no bf16 units, where torch's are 4 to 20 times as slow as those in fp32."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

MATMULS = (
    *("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out", "baddbmm", "baddbmm_"),
    *("convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
)


def _is_bf16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16


def _through_fp32(name: str) -> Any:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not all(map(_is_bf16, args[:2])):
            return stock.call_boxed(keys, *args, **kwargs)
        target = args[0] if name.endswith("_") else kwargs.pop("out", None)
        args = tuple(value.float() if _is_bf16(value) else value for value in args)
        kwargs = {key: value.float() if _is_bf16(value) else value for key, value in kwargs.items()}
        result = getattr(torch.ops.aten, name.removesuffix(".out"))(*args, **kwargs)
        if target is not None:
            return target.resize_(result.shape).copy_(result)
        if name.endswith("backward"):
            return tuple(None if gradient is None else gradient.bfloat16() for gradient in result)
        # Attention also gives its log-sum-exp, which is fp32 at any precision.
        return (result[0].bfloat16(), result[1]) if isinstance(result, tuple) else result.bfloat16()

    return kernel


@cache
def multiply_bf16_in_fp32() -> object:
    """For the rest of this process. The function is the same: bf16 units also add in fp32, and round once."""
    library = torch.library.Library("aten", "IMPL")
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        with warnings.catch_warnings(action="ignore"):
            for name in MATMULS:
                library.impl(name, _through_fp32(name), "CPU", with_keyset=True)
    # The kernels last as long as the library, which the cache keeps.
    return library
