"""MX-quantised tensors: in numpy, in checkpoints and in TVM functions."""

from .checkpoints import Checkpoint, load
from .functions import dequantize_element, dequantize_func, dequantize_tensor, quantize_func
from .quantizer import quantize
from .repacking import RepackedTensor, repack
from .tensor import MxTensor

__all__ = [
    "Checkpoint",
    "MxTensor",
    "RepackedTensor",
    "dequantize_element",
    "dequantize_func",
    "dequantize_tensor",
    "load",
    "quantize",
    "quantize_func",
    "repack",
]
