"""The emulated PTX instructions: for each pattern of opcodes, the C++ that does the same.

To add one, write a function under `@emulates`. It gets the instruction and the pattern's groups.
"""

import re

from ...descriptions.mma import MMA_INSTRUCTIONS, OPERANDS
from ..fragments import fragment_tables
from .opcodes import Instruction, emulates, not_emulated, register_array, space_of, type_of

_INTEGER = r"[bsu](?:8|16|32|64)"
_FLOAT = r"f16|bf16|tf32|f32|f64|e4m3|e5m2"
_SPACE = r"(?:\.(global|shared|shared::cta|shared::cluster))?"
_ORDERING = r"(?:\.(?:weak|volatile))?"
_CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"


def _bits(name: str) -> int:
    return 8 if name.startswith("e") else int(re.sub(r"\D", "", name))


def _with_results(registers: list[str], call: str) -> str:
    """Run a call that fills the array `results`, and copy that to the registers."""
    copies = " ".join(f"{register} = results[{i}];" for i, register in enumerate(registers))
    return f"ptx::Register results[{len(registers)}]; {call}; {copies}"


# Matrices


@emulates(r"mma\..*")
def _mma(instruction: Instruction) -> str:
    mma = next((one for one in MMA_INSTRUCTIONS if one.mnemonic == instruction.opcode), None)
    if mma is None:
        raise not_emulated(instruction)
    tables, fragments = fragment_tables(mma)
    results, *sources = instruction.vectors
    return " ".join(
        [
            tables,
            f"static const ptx::Mma mma = {{{mma.m}, {mma.n}, {mma.k}, {fragments}}};",
            *map(register_array, OPERANDS, sources),
            _with_results(results, "ptx::mma(mma, results, A, B, C)"),
        ]
    )


@emulates(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def _ldmatrix(instruction: Instruction, count: str, transpose: str | None) -> str:
    results, (address,) = instruction.vectors
    call = f"ptx::ldmatrix({address}, {int(bool(transpose))}, results, {count})"
    return _with_results(results, call)


@emulates(r"stmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def _stmatrix(instruction: Instruction, count: str, transpose: str | None) -> str:
    (address,), values = instruction.vectors
    call = f"ptx::stmatrix({address}, {int(bool(transpose))}, values, {count});"
    return f"{register_array('values', values)} {call}"


# Memory


@emulates(rf"ld{_ORDERING}{_SPACE}{_CACHE_HINTS}(?:\.v[248])?\.({_INTEGER}|f32|f64)")
def _load(instruction: Instruction, space: str | None, element: str) -> str:
    results, (address,) = instruction.vectors[:2]
    pointer = f"ptx::to_pointer({space_of(space)}, {address})"
    call = f"ptx::load({pointer}, {type_of(element)}, results, {len(results)})"
    return _with_results(results, call)


@emulates(rf"st{_ORDERING}{_SPACE}{_CACHE_HINTS}(?:\.v[248])?\.({_INTEGER}|f32|f64)")
def _store(instruction: Instruction, space: str | None, element: str) -> str:
    (address,), values = instruction.vectors[:2]
    pointer = f"ptx::to_pointer({space_of(space)}, {address})"
    call = f"ptx::store({pointer}, {type_of(element)}, values, {len(values)});"
    return f"{register_array('values', values)} {call}"


@emulates(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::\w+)*")
def _cp_async(instruction: Instruction) -> str:
    operands = instruction.operands[: -1 if instruction.has("L2::cache_hint") else None]
    to, source, size, *limit = operands
    source_size = limit[0] if limit else size
    if limit and instruction.is_predicate[3]:  # the ignore-src form
        source_size = f"{limit[0]} ? 0 : {size}"
    return f"ptx::cp_async({to}, {source}, {size}, {source_size});"


@emulates(r"cp\.async\.commit_group")
def _cp_async_commit(_: Instruction) -> str:
    return "ptx::cp_async_commit();"


@emulates(r"cp\.async\.wait_group")
def _cp_async_wait(instruction: Instruction) -> str:
    return f"ptx::cp_async_wait({instruction.operands[0]});"


@emulates(r"cp\.async\.wait_all")
def _cp_async_wait_all(_: Instruction) -> str:
    return "ptx::cp_async_commit(); ptx::cp_async_wait(0);"


@emulates(r"prefetch(?:\.global)?\.L[12](?:::\w+)?")
def _prefetch(instruction: Instruction) -> str:
    return f"ptx::prefetch({instruction.operands[0]});"


@emulates(r"cp\.async\.bulk\.prefetch\.L2\.global")
def _prefetch_bulk(instruction: Instruction) -> str:
    first, size = instruction.operands
    return f"ptx::prefetch({first}); ptx::prefetch({first} + {size} - 1);"


@emulates(r"cvta\.to\.shared(?:::cta|::cluster)?\.u64")
def _to_shared_address(instruction: Instruction) -> str:
    result, pointer = instruction.operands
    return f"{result} = ptx::shared_address((void*){pointer});"


@emulates(r"mapa(?:\.(shared::cluster))?\.u(?:32|64)")
def _mapa(instruction: Instruction, space: str | None) -> str:
    return instruction.assign("ptx::mapa", space_of(space))


# Synchronisation


@emulates(r"barrier\.cluster\.(arrive|wait)(?:\.(?:release|relaxed|acquire))?(?:\.aligned)?")
def _cluster_barrier(_: Instruction, step: str) -> str:
    return f"emu::{step}_cluster();"


@emulates(r"bar\.warp\.sync")
def _warp_barrier(instruction: Instruction) -> str:
    return f"emu::sync_warp(uint32_t({instruction.operands[0]}));"


@emulates(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def _block_barrier(instruction: Instruction, step: str) -> str:
    if len(instruction.operands) == 1:
        return "emu::sync_live_threads();"
    return f"ptx::named_barrier({', '.join(instruction.operands)}, {int(step == 'sync')});"


@emulates(r"bra(?:\.uni)?")
def _branch(instruction: Instruction) -> str:
    return f"goto {instruction.operands[0]};"


@emulates(
    r"griddepcontrol\.(?:wait|launch_dependents)|membar\.\w+|"
    r"fence\.(?!proxy\.async(?:$|\.shared))[\w.:]+"
)
def _no_effect(_: Instruction) -> str:
    """Launches run one after another, and every store is visible at once."""
    return ""


# Bits and integers


@emulates(rf"mov\.(pred|{_INTEGER}|f32|f64)")
def _move(instruction: Instruction, whole: str) -> str:
    results, sources = instruction.vectors
    if len(results) == len(sources):
        return f"{results[0]} = {sources[0]};"
    bits = _bits(whole) // max(len(results), len(sources))
    mask = f"{(1 << bits) - 1}ull"
    if len(results) == 1:
        parts = (f"({source} & {mask}) << {i * bits}" for i, source in enumerate(sources))
        return f"{results[0]} = {' | '.join(parts)};"
    return " ".join(f"{r} = {sources[0]} >> {i * bits} & {mask};" for i, r in enumerate(results))


@emulates(rf"setp\.(eq|ne|lt|le|gt|ge)\.({_INTEGER})")
def _compare(instruction: Instruction, relation: str, element: str) -> str:
    result, *sources = instruction.operands
    cast = "int64_t" if element.startswith("s") else ""
    a, b = (f"{cast}(ptx::extend({type_of(element)}, {source}))" for source in sources)
    operator = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}[relation]
    return f"{result} = {a} {operator} {b};"


@emulates(rf"selp\.(?:{_INTEGER}|f32|f64)")
def _select(instruction: Instruction) -> str:
    return "{0} = {3} ? {1} : {2};".format(*instruction.operands)


@emulates(rf"(and|or|xor|add|sub|mul\.lo)\.{_INTEGER}")
def _wrapping(instruction: Instruction, name: str) -> str:
    operator = {"and": "&", "or": "|", "xor": "^", "add": "+", "sub": "-", "mul.lo": "*"}[name]
    result, a, b = instruction.operands
    return f"{result} = {a} {operator} {b};"


@emulates(r"(?:mul|mad)\.(hi|wide)\.([su](?:16|32))")
def _multiply_wide(instruction: Instruction, part: str, element: str) -> str:
    result, a, b, *addend = instruction.operands
    product = " * ".join(f"ptx::extend({type_of(element)}, {source})" for source in (a, b))
    terms = f"({product} >> {_bits(element) if part == 'hi' else 0})", *addend
    return f"{result} = {' + '.join(terms)};"


@emulates(r"(prmt|lop3)\.b32")
def _permute_or_combine(instruction: Instruction, name: str) -> str:
    return instruction.assign(f"ptx::{name}")


@emulates(r"dp4a\.([su])32\.([su])32")
def _dp4a(instruction: Instruction, a_sign: str, b_sign: str) -> str:
    return instruction.assign("ptx::dp4a", type_of(f"{a_sign}8"), type_of(f"{b_sign}8"))


@emulates(r"dp2a\.lo\.u32\.u32")
def _dp2a(instruction: Instruction) -> str:
    result, a, b, c = instruction.operands
    return f"{result} = ({a} & 0xFFFF) * ({b} & 0xFF) + ({a} >> 16) * ({b} >> 8 & 0xFF) + {c};"


@emulates(rf"cvt\.({_INTEGER})\.({_INTEGER})")
def _convert_integer(instruction: Instruction, to: str, source: str) -> str:
    result, value = instruction.operands
    return f"{result} = ptx::extend({type_of(to)}, ptx::extend({type_of(source)}, {value}));"


# Floats


def _float_mode(instruction: Instruction, element: str, rounding: str | None) -> str:
    flags = ", ".join(str(instruction.has(flag)).lower() for flag in ("ftz", "satfinite"))
    return f"{{{type_of(element)}, ptx::Rounding::{rounding or 'rn'}, {flags}}}"


@emulates(r"(add|sub|mul|fma)(?:\.(rn|rz))?(?:\.ftz)?\.(f16|bf16|f32)(x2)?")
def _calculate(
    instruction: Instruction, name: str, rounding: str | None, element: str, pair: str | None
) -> str:
    mode = _float_mode(instruction, element, rounding)
    return instruction.assign("ptx::calculate", f"ptx::Arithmetic::{name}", mode, 2 if pair else 1)


@emulates(r"(div|rcp|sqrt|rsqrt|ex2)\.(?:rn|approx)(?:\.ftz)?\.f32")
def _function(instruction: Instruction, name: str) -> str:
    return _calculate(instruction, name, None, "f32", None)


@emulates(r"(min|max)\.NaN\.f32")
def _extreme(instruction: Instruction, name: str) -> str:
    return instruction.assign("ptx::extreme", type_of("f32"), int(name == "max"))


@emulates(r"(min|max)\.NaN\.(b?f16)x2")
def _extremes(instruction: Instruction, name: str, element: str) -> str:
    result, a, b = instruction.operands
    pick = f"ptx::extreme({type_of(element)}, {int(name == 'max')}, "
    return f"{result} = {pick}{a} & 0xFFFF, {b} & 0xFFFF) | {pick}{a} >> 16, {b} >> 16) << 16;"


@emulates(r"(min|max)\.f32")
def _extreme_of_numbers(instruction: Instruction, name: str) -> str:
    result, *sources = instruction.operands
    a, b = (f"emu::pun<float>({source})" for source in sources)
    return f"{result} = emu::pun<ptx::Register>({name}({a}, {b}));"


@emulates(
    rf"cvt(?:\.(rna?|rz|rm|rp))?(?:\.ftz|\.satfinite)*\.({_FLOAT})(x2)?\.({_FLOAT}|[su]32)(?:x2)?"
)
def _convert_float(
    instruction: Instruction, rounding: str | None, to: str, pair: str | None, source: str
) -> str:
    result, *values = instruction.operands
    if pair and len(values) == 1:
        values = [f"{values[0]} >> {_bits(source)}", values[0]]
    mode = _float_mode(instruction, to, rounding)
    # The first of two sources goes to the upper half.
    parts = (
        f"ptx::convert({mode}, {type_of(source)}, {value}) << {i * _bits(to)}"
        for i, value in enumerate(reversed(values))
    )
    return f"{result} = {' | '.join(parts)};"
