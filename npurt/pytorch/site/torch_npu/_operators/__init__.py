"""The vendor's own operators, as `torch_npu.<name>`. Those that work are also `torch.ops.npu.<name>`."""

from torch_npu._operators._attention import npu_fusion_attention
from torch_npu._operators._elementwise import npu_rms_norm, npu_rotary_mul, npu_swiglu
from torch_npu._operators._formats import Format, get_npu_format, npu_dtype_cast, npu_format_cast, npu_format_cast_
from torch_npu._operators._refused import REFUSED

__all__ = [
    "Format",
    "get_npu_format",
    "npu_dtype_cast",
    "npu_format_cast",
    "npu_format_cast_",
    "npu_fusion_attention",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
]

globals().update(REFUSED)
__all__ += list(REFUSED)
