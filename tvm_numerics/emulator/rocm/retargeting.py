"""Rewrites an AMD GPU's LLVM IR for the host, with a check before every access."""

import platform
import re
from collections.abc import Iterator, Sequence
from math import prod

from ..backend import Kernel
from ..errors import EmulationError

_NAME = r'(?:[-\w.$]+|"[^"]*")'
_TYPE = r"(?:<\d+ x \w+>|\[\d+ x .+\]|\w+)"
_KERNEL = re.compile(rf"^define .*amdgpu_kernel void @({_NAME})\((.*)\).*\{{$", re.M)
_SHARED_ARRAY = re.compile(rf"^(@{_NAME}) = .*addrspace\(3\) global ({_TYPE}) .*$", re.M)
_INSTRUCTION = re.compile(
    r"^declare (?:.* )??(<\d+ x \w+>|\w+) @(llvm\.amdgcn\.[\w.]+)\((.*)\)", re.M
)
_ACCESS = re.compile(
    rf"^  (?:%{_NAME} = )?(?P<verb>load|store|atomicrmw) (?P<volatile>volatile )?"
    rf"(?:(?P<type>{_TYPE})(?: .*?)?, |\w+ )ptr (?P<address>%{_NAME}|@{_NAME}|\w+ .*\))"
    rf"(?:, (?P<operand>\w+) .*?)??, align (?P<alignment>\d+)"
)
_REWRITES = {
    r"^(target|attributes) .*": "",
    r",? addrspace\(\d+\)": "",
    r"\baddrspacecast\b": "bitcast",
    r"\bamdgpu_kernel ": "",
    r"\btail call\b": "call",
    r" #\d+": "",
    r"\bbfloat\b": "i16",  # TVM only passes such values on, and the host might convert them
}
_SCALAR_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_C_TYPES = {"ptr": "void*", "float": "float", "double": "double", "i1": "bool"}
_MARGIN = 1 << 24  # kAdoptedMargin in runtime/memory.h
_SLOT_BYTES = 128  # room for any operand


class Module:
    """The IR that TVM emitted."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._shared = {name: _size(kind) for name, kind in _SHARED_ARRAY.findall(source)}
        self._signatures = {
            name: (result, _parameter_types(parameters))
            for result, name, parameters in _INSTRUCTION.findall(_on_host(source))
        }

    @property
    def instructions(self) -> list[str]:
        """The intrinsics that C++ must define, each under `symbol_of` its name."""
        return list(self._signatures)

    def for_host(self) -> str:
        """IR that names no target."""
        lines = _on_host(_SHARED_ARRAY.sub("", self._source)).split("\n")
        text = "\n".join(new for item in enumerate(lines, 1) for new in self._checked(*item))
        for number, name in enumerate(self._shared):
            middle = f"getelementptr (i8, ptr @emu_shared_{number}, i64 {_MARGIN})"
            text = re.sub(rf"{re.escape(name)}(?![-\w.$])", middle, text)
            text += f"\n@emu_shared_{number} = external global i8"
        # Unoptimised code compiles fastest. Without F16C, halves would need a recent libgcc.
        features = '"target-features"="+f16c"' if platform.machine() == "x86_64" else ""
        return "\n".join(
            [
                text,
                *(_stand_in(name, *signature) for name, signature in self._signatures.items()),
                "declare void @emu_at_line(i32)",
                "declare void @emu_access(i32, ptr, i64, i64, i32, i32)",
                f"attributes #0 = {{ noinline optnone {features} }}",
            ]
        )

    def launcher(self, kernels: Sequence[Kernel]) -> Iterator[str]:
        """C++ that defines emu::call_kernel and the shared arrays."""
        found = {name.strip('"'): parameters for name, parameters in _KERNEL.findall(self._source)}
        statements = []
        for number, (name, size) in enumerate(self._shared.items()):
            yield f"alignas(64) char emu_shared_{number}[{size + 2 * _MARGIN}];"
            memory = f"emu_shared_{number} + {_MARGIN}"
            statements.append(f'amdgcn::adopt_lds("{name[1:]}", {memory}, {size});')
        for number, kernel in enumerate(kernels):
            kinds = _parameter_types(_on_host(found[kernel.name]))
            if "half" in kinds:
                raise EmulationError(
                    f"{kernel.name} has a float16 parameter, which ROCm cannot pass"
                )
            types = ", ".join(_C_TYPES.get(kind, f"int{kind[1:]}_t") for kind in kinds)
            values = (f"arguments[{i}].{kind}" for i, kind in enumerate(kernel.parameter_kinds))
            symbol = f"emu_kernel_{list(found).index(kernel.name)}"
            yield f'extern "C" void {symbol}({types});'
            statements.append(f"if (kernel == {number}) {symbol}({', '.join(values)});")
        yield "void emu::call_kernel(int kernel, const emu::Argument* arguments) {"
        yield from statements
        yield "}"

    def _checked(self, number: int, line: str) -> Iterator[str]:
        if line.startswith("define "):
            line = self._definition(number, line)
        elif _INSTRUCTION.match(line):
            return
        elif access := _ACCESS.match(line):
            size, flags = (
                _size(access["type"] or access["operand"]),
                access.group("verb", "volatile"),
            )
            yield (
                f"  call void @emu_access(i32 {number}, ptr {access['address']}, i64 {size}, "
                f"i64 {access['alignment']}, i32 {int(flags[0] != 'load')}, "
                f"i32 {int(bool(flags[1]))})"
            )
        elif re.match(rf"  (%{_NAME} = )?(load|store|atomicrmw|cmpxchg) ", line):
            raise EmulationError(f"the access at line {number} is not emulated")
        elif (callee := re.search(r"@(llvm\.[\w.]+)\(", line)) and callee[1] in self._signatures:
            yield f"  call void @emu_at_line(i32 {number})"
            line = line.replace(callee[0], f"@emu.{callee[1]}(")
        yield line

    def _definition(self, number: int, line: str) -> str:
        """Kernels get names that C++ can spell."""
        starts = [
            self._source.count("\n", 0, x.start()) + 1 for x in _KERNEL.finditer(self._source)
        ]
        if number in starts:
            line = re.sub(rf"@{_NAME}", f"@emu_kernel_{starts.index(number)}", line, count=1)
        return re.sub(r"\)( \w*unnamed_addr)?((?: !\w+ !\d+)* \{)$", r") #0\2", line)


def symbol_of(instruction: str) -> str:
    """The C function that performs an intrinsic: (result, operands), all by address."""
    return "emu_" + instruction.replace(".", "_")


def _on_host(ir: str) -> str:
    for pattern, replacement in _REWRITES.items():
        ir = re.sub(pattern, replacement, ir, flags=re.M)
    return ir


def _parameter_types(parameters: str) -> list[str]:
    bare = re.sub(r'\([^()]*\)|"[^"]*"', "", parameters)
    return re.findall(r"(?:^|, )(<\d+ x \w+>|\w+)", bare)


def _size(kind: str) -> int:
    *counts, scalar = kind.translate(dict.fromkeys(map(ord, "<>[]"))).split(" x ")
    return prod(map(int, counts)) * (_SCALAR_BYTES.get(scalar) or -(-int(scalar[1:]) // 8))


def _stand_in(name: str, result: str, parameters: Sequence[str]) -> str:
    """Operands pass through memory, each padded with zeros, so that no ABI matters."""
    listed = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(parameters))
    lines = [
        f"declare void @{symbol_of(name)}(ptr, ptr)",
        f"define internal {result} @emu.{name}({listed}) #0 {{",
        f"  %slots = alloca [{len(parameters) + 1} x [{_SLOT_BYTES} x i8]], align {_SLOT_BYTES}",
    ]
    for i, kind in enumerate(parameters):
        lines += [
            f"  %slot{i} = getelementptr i8, ptr %slots, i64 {i * _SLOT_BYTES}",
            f"  store i64 0, ptr %slot{i}",
            f"  store {kind} %value{i}, ptr %slot{i}",
        ]
    lines += [
        f"  %result = getelementptr i8, ptr %slots, i64 {len(parameters) * _SLOT_BYTES}",
        f"  call void @{symbol_of(name)}(ptr %result, ptr %slots)",
    ]
    if result == "void":
        return "\n".join([*lines, "  ret void", "}"])
    return "\n".join([*lines, f"  %x = load {result}, ptr %result", f"  ret {result} %x", "}"])
