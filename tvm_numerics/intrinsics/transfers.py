"""The intrinsics that move fragments between memory and registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..descriptions.dtypes import ELEMENT_TYPES
from ..descriptions.layouts import Layout, Step, doublings, weigh_bits
from ..descriptions.mma import MmaInstruction, MmaTile
from ..expressions.script import Buffer, Expr, Window, alias, store
from .fragments import GuardedIntrinsic, each_lane, fragment_parameter, per_register
from .intrinsic import Parameter

MEMORY_SCOPES = ("shared", "shared.dyn", "global")
_VECTOR_BITS = 128
_BANK_ROW_BITS = 1024  # shared memory serves so many at once


@dataclass(frozen=True)
class _Transfer(GuardedIntrinsic):
    """A copy between an operand's fragment and a tile in memory that may be stored transposed."""

    tile: MmaTile
    operand: str
    scope: str
    transposed: bool = False

    @property
    def layout(self) -> Layout:
        """The fragment's layout in terms of the rows and columns in memory."""
        layout = self.tile.layout(self.operand)
        return layout.transposed() if self.transposed else layout

    @property
    def dtype(self) -> str:
        """The dtype of both buffers."""
        return self.tile.storage(self.operand)

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "SS", self.layout.shape

    def _variant(self) -> list[str]:
        return [self.dtype, self.scope, "trans" if self.transposed else ""]

    def _fragment(self) -> Parameter:
        return fragment_parameter("fragment", self.layout, self.dtype)


class Store(_Transfer):
    """memory = fragment."""

    def name_parts(self) -> Sequence[str]:
        m, n, _ = self.tile.shape
        return self.tile.instruction.family, "store", f"m{m}n{n}", *self._variant()

    def parameters(self) -> Sequence[Parameter]:
        return Parameter("tile", self.layout.shape, self.dtype, self.scope), self._fragment()

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        return buffers[0][tuple(indices)], buffers[1][self.layout.owner(*indices)]

    def implement(self, *buffers: Buffer) -> None:
        memory, fragment = buffers
        with each_lane(self.tile.lanes) as lane:
            for i in range(self.layout.elements):
                store(memory[self.layout.position(lane, i)], fragment[lane, i])


@dataclass(frozen=True)
class _Ldmatrix:
    """The layout's steps that pick among an 8 x 8 matrix's rows, and among the matrices."""

    row_steps: tuple[Step, ...]
    matrix_steps: tuple[Step, ...]
    trans: bool


class Load(_Transfer):
    """fragment = memory, by the widest instruction that the layout allows."""

    def name_parts(self) -> Sequence[str]:
        family, shape = self.tile.instruction.family, self.tile.shape_name
        return family, "load", self.operand.lower(), shape, *self._variant()

    def parameters(self) -> Sequence[Parameter]:
        widest = _VECTOR_BITS if self._ldmatrix() else self._vector_bits()
        alignment = widest // self._bits() or (8 if self._bits() == 4 else 1)
        memory = Parameter("tile", self.layout.shape, self.dtype, self.scope, alignment)
        return self._fragment(), memory

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        return buffers[0][self.layout.owner(*indices)], buffers[1][tuple(indices)]

    def simultaneous_steps(self) -> tuple[Step, ...]:
        """The steps between the addresses that must fall in different shared-memory banks."""
        if plan := self._ldmatrix():
            return plan.row_steps
        lanes = _BANK_ROW_BITS // max(self._vector_bits(), self._bits(), 32)
        return self.layout.lane_steps[: len(doublings(1, lanes))]

    def implement(self, *buffers: Buffer) -> None:
        fragment, memory = buffers
        with each_lane(self.tile.lanes) as lane:
            if plan := self._ldmatrix():
                self._load_matrices(plan, self._words(fragment, lane), memory, lane)
            elif self._vector_bits():
                self._load_vectors(fragment, memory, lane)
            elif self._bits() == 4:
                self._load_nibbles(self._words(fragment, lane), memory, lane)
            else:
                for i in range(self.layout.elements):
                    store(fragment[lane, i], memory[self.layout.position(lane, i)])

    def _bits(self) -> int:
        return ELEMENT_TYPES[self.dtype].bits

    def _run(self) -> int:
        """How many of a lane's first elements are neighbours in memory."""
        run = 1
        for step in self.layout.element_steps:
            if step != (0, run):
                break
            run *= 2
        return run

    def _vector_bits(self) -> int:
        """The width of the vectors that a lane loads, or 0. MFMA's runs are short."""
        bits = min(self._run() * self._bits(), _VECTOR_BITS)
        return bits if bits >= (_VECTOR_BITS if self._is_nvidias() else 32) else 0

    def _is_nvidias(self) -> bool:
        return isinstance(self.tile.instruction, MmaInstruction)

    def _words(self, fragment: Buffer, lane: Expr) -> Buffer:
        return alias("words", fragment[lane, 0], self.layout.elements * self._bits() // 32)

    def _ldmatrix(self) -> _Ldmatrix | None:
        """ldmatrix gives four lanes a 16-byte row, or with .trans gives eight lanes one."""
        if self.scope == "global" or self._bits() > 32 or not self._is_nvidias():
            return None
        lanes, elements = self.layout.lane_steps, self.layout.element_steps
        within_word = len(doublings(1, per_register(self.dtype)))
        along_row = tuple((0, col) for col in doublings(1, _VECTOR_BITS // self._bits()))
        if elements[:within_word] + lanes[:2] == along_row:
            return _Ldmatrix(lanes[2:], elements[within_word:], trans=False)
        if self._bits() == 16 and lanes[2:] == along_row:
            return _Ldmatrix(elements[:1] + lanes[:2], elements[1:], trans=True)
        return None

    def _load_matrices(self, plan: _Ldmatrix, words: Buffer, memory: Buffer, lane: Expr) -> None:
        count = min(4, int(words.shape[0]))
        # Lane l supplies row l % 8 of matrix l // 8; further matrices take another instruction.
        by_lane, by_repeat = plan.row_steps + plan.matrix_steps[:2], plan.matrix_steps[2:]
        for repeat in range(int(words.shape[0]) // count):
            start = tuple(
                weigh_bits(lane, [step[axis] for step in by_lane])
                + weigh_bits(repeat, [step[axis] for step in by_repeat])
                for axis in (0, 1)
            )
            targets = [words[repeat * count + i] for i in range(count)]
            load_matrices(targets, memory[start], plan.trans)

    def _load_vectors(self, fragment: Buffer, memory: Buffer, lane: Expr) -> None:
        words, count = self._words(fragment, lane), self._vector_bits() // 32
        for first in range(0, int(words.shape[0]), count):
            position = self.layout.position(lane, first * 32 // self._bits())
            source = alias("source", memory[position], count)
            store(words[neighbours(first, count)], source[neighbours(0, count)])

    def _load_nibbles(self, words: Buffer, memory: Buffer, lane: Expr) -> None:
        """TVM addresses int4 by the 32-bit word that holds it."""
        for word in range(int(words.shape[0])):
            if self._run() >= 8:
                source = alias("source", memory[self.layout.position(lane, 8 * word)], 1)
                store(words[word], source[0])
                continue
            nibbles = []
            for i in range(8):
                row, col = self.layout.position(lane, 8 * word + i)
                source = alias("source", memory[row, col - col % 8], 1)
                nibble = (source[0] >> (col % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
                nibbles.append(nibble << tirx.const(4 * i, "uint32"))
            store(words[word], reduce(or_, nibbles))


@dataclass(frozen=True)
class CodeLoad(Load):
    """The bytes with the MX codes of a packed tile's fragment, from rows that run along K."""

    codes_per_byte: int = 1

    @property
    def layout(self) -> Layout:
        def in_bytes(steps: tuple[Step, ...]) -> tuple[Step, ...]:
            scaled = ((row, col // self.codes_per_byte) for row, col in steps)
            return tuple(step for step in scaled if any(step))

        elements = super().layout
        return Layout(in_bytes(elements.lane_steps), in_bytes(elements.element_steps))

    @property
    def dtype(self) -> str:
        return "uint8"

    def _variant(self) -> list[str]:
        return [*super()._variant(), f"x{self.codes_per_byte}"]

    def _vector_bits(self) -> int:
        return min(self._run() * self._bits(), _VECTOR_BITS)

    def _load_vectors(self, fragment: Buffer, memory: Buffer, lane: Expr) -> None:
        """Eight bytes move as one integer."""
        if self._vector_bits() != 64:
            return super()._load_vectors(fragment, memory, lane)
        for first in range(0, self.layout.elements, 8):
            source = alias("source", memory[self.layout.position(lane, first)], 1, "uint64")
            store(alias("codes", fragment[lane, first], 1, "uint64")[0], source[0])


def load_matrices(words: Sequence[Expr], row: Expr, transposed: bool = False) -> None:
    """One 8 x 8 matrix of 16-bit values for each word. `row` starts the row this lane names."""
    mnemonic = f"ldmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transposed}.shared.b16"
    T.evaluate(T.ptx[mnemonic](*words, tirx.address_of(row)))


def copy_words(target: Expr, source: Expr, count: int) -> None:
    """Copy 32-bit words from one element on to another, in the widest vectors."""
    to, of = alias("to", target, count), alias("of", source, count)
    width = min(count, _VECTOR_BITS // 32)
    for first in range(0, count, width):
        index = neighbours(first, width)
        store(to[index], of[index])


def neighbours(first: int, count: int) -> Expr:
    """The index of a vector, or of one element."""
    return tirx.Ramp(first, 1, count) if count > 1 else first
