"""Matmuls that a user scheduled with the groups of warpgroups."""

from dataclasses import dataclass

import numpy as np
import tvm
from support import poisoned, small_integers
from tvm import te

import tvm_numerics as tn

LANES = 128


@dataclass(frozen=True)
class Case:
    """`roles` are those that it uses besides "init". Without a copy role, threads do the copy."""

    dtype: str
    width: int
    scope: str
    roles: str
    trans_a: bool = False
    trans_b: bool = True
    warpgroups: int = 2
    line_bytes: int = 128  # of a stage along K
    padding: int = 0

    @property
    def acc_dtype(self):
        return "float32" if "float" in self.dtype else "int32"

    @property
    def out_dtype(self):
        return self.dtype if "rounded" in self.roles else self.acc_dtype

    @property
    def extents(self):
        """Two blocks each way, and three stages."""
        return 128 * self.warpgroups, 2 * self.width, 3 * self.stage_k

    @property
    def stage_k(self):
        return self.line_bytes // np.dtype(self.dtype).itemsize

    def __str__(self):
        return f"{self.dtype}-n{self.width}-{self.scope}"


def unscheduled(case):
    """A batch of two for A and C, so that tensor maps have two and three dimensions."""
    m, n, k = case.extents
    a = te.placeholder((2, k, m) if case.trans_a else (2, m, k), case.dtype, "A")
    b = te.placeholder((n, k) if case.trans_b else (k, n), case.dtype, "B")
    r = te.reduce_axis((0, k), "r")

    def element(batch, i, j):
        left = a[batch, r, i] if case.trans_a else a[batch, i, r]
        right = b[j, r] if case.trans_b else b[r, j]
        return te.sum(left.astype(case.acc_dtype) * right.astype(case.acc_dtype), r)

    c = sums = te.compute((2, m, n), element, "sums")
    if case.out_dtype != case.acc_dtype:
        c = te.compute(sums.shape, lambda *at: sums[at].astype(case.out_dtype), "rounded")
    return te.create_prim_func([a, b, c])


def innermost_tile(sch, block, shape):
    """Split the last two loops by `shape`. Returns the loops over tiles, and the tile's first."""
    rows, cols = (
        sch.split(x, [None, n]) for x, n in zip(sch.get_loops(block)[-2:], shape, strict=True)
    )
    sch.reorder(rows[0], cols[0], rows[1], cols[1])
    return rows[0], cols[0], rows[1]


def scheduled(case, target):
    roles, sch = case.roles.split(), tvm.s_tir.Schedule(unscheduled(case))
    copy_c = next((role for role in roles if role in ("copy_c", "copy_rounded")), None)
    depth = 32 // np.dtype(case.dtype).itemsize
    group = tn.get_intrin_group(
        target,
        *(case.dtype, case.acc_dtype, case.scope, case.scope if copy_c else "global"),
        *(case.trans_a, case.trans_b),
        shape=f"m64n{case.width}k{depth}",
    )
    block = sch.get_sblock("sums")
    batch, i, j, k = sch.get_loops(block)
    i0, i1, i2 = sch.split(i, [None, case.warpgroups, 64])
    j0, j1 = sch.split(j, [None, case.width])
    k0, k1, k2 = sch.split(k, [None, case.stage_k // depth, depth])
    sch.reorder(i0, j0, i1, k0, k1, i2, j1, k2)
    sch.bind(sch.fuse(batch, i0, j0), "blockIdx.x")
    sch.bind(i1, "threadIdx.y")

    loops = {"compute_loaded" if "load_a" in roles else "compute": i2}
    for number, role in enumerate(("copy_a", "copy_b")):
        copy = sch.cache_read(block, number, case.scope)
        sch.compute_at(copy, k0, preserve_unit_loops=True)
        if case.padding:
            sch.storage_align(copy, 0, axis=-2, factor=32, offset=case.padding)
        if role in roles:
            rows, _, loops[role] = innermost_tile(sch, copy, group.intrinsics[role].shape)
            if role == "copy_a" and sch.get(rows).extent == case.warpgroups:
                sch.bind(rows, "threadIdx.y")  # each copies its own; B is left to the first
        else:
            elements = sch.fuse(*sch.get_loops(copy)[-2:])
            _, warpgroup, lane, vector = sch.split(elements, [None, case.warpgroups, LANES, 4])
            sch.bind(warpgroup, "threadIdx.y")
            sch.bind(lane, "threadIdx.x")
            sch.vectorize(vector)
    if "load_a" in roles:
        load = sch.cache_read(block, 0, "warp")
        sch.compute_at(load, k1, preserve_unit_loops=True)
        sch.transform_layout(load, ("write", 0), group.layouts["A"].tiled_index_map)
        loops["load_a"] = sch.get_loops(load)[-2]

    if "store_rounded" in roles:
        sch.set_scope(block, 0, "warp")
        store = sch.get_sblock("rounded")
        output = sch.cache_write(store, 0, case.scope)
    else:
        output = sch.cache_write(block, 0, case.scope) if copy_c else None
        store = sch.cache_write(block, 0, "warp")
    sch.reverse_compute_at(store, i1)
    if copy_c:
        sch.reverse_compute_at(output, i1)
        loops[copy_c] = innermost_tile(sch, output, group.intrinsics[copy_c].shape)[-1]
    sch.transform_layout(store, ("read", 0), group.layouts["C"].tiled_index_map)
    loops["store" if "store" in roles else "store_rounded"] = sch.get_loops(store)[-2]
    loops["init"] = sch.get_loops(sch.decompose_reduction(block, k0))[-2]
    for role in ("init", *roles):
        sch.tensorize(loops[role], group[role])
    return sch.mod["main"]


def warpgroup_matmul(case, target, random):
    """A scheduled function, its arguments, and the result that is due in the last."""
    m, n, k = case.extents
    if "int8" in case.dtype:  # the whole range, which tells signed from unsigned
        a, b = (random.integers(0, 256, s, np.uint8).view(case.dtype) for s in ((2, m, k), (k, n)))
    else:
        a, b = (small_integers(random, shape, case.dtype) for shape in ((2, m, k), (k, n)))
    stored = a.swapaxes(1, 2) if case.trans_a else a, b.T if case.trans_b else b
    arrays = [*map(np.ascontiguousarray, stored), poisoned((2, m, n), case.out_dtype)]
    due = (a.astype(float) @ b.astype(float)).astype(case.out_dtype)
    return scheduled(case, target), arrays, due
