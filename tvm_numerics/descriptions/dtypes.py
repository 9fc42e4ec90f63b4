"""The element types that matrix instructions read and write."""

from dataclasses import dataclass

FLOAT16_BIAS = 15


@dataclass(frozen=True)
class ElementType:
    """An element type under its PTX name, with the TVM dtype of the buffers that hold it."""

    ptx: str
    bits: int
    storage: str


ELEMENT_TYPES = {
    "float16": ElementType("f16", 16, "float16"),
    "bfloat16": ElementType("bf16", 16, "bfloat16"),
    "tf32": ElementType("tf32", 32, "float32"),
    "float32": ElementType("f32", 32, "float32"),
    "float64": ElementType("f64", 64, "float64"),
    "float8_e4m3fn": ElementType("e4m3", 8, "float8_e4m3fn"),
    "float8_e5m2": ElementType("e5m2", 8, "float8_e5m2"),
    "int4": ElementType("s4", 4, "int4"),
    "int8": ElementType("s8", 8, "int8"),
    "uint8": ElementType("u8", 8, "uint8"),
    "int32": ElementType("s32", 32, "int32"),
}


def accumulator_dtype(dtype: str) -> str:
    """The type in which products of `dtype` are summed unless the user says otherwise."""
    if "int" in dtype:
        return "int32"
    return "float64" if dtype == "float64" else "float32"
