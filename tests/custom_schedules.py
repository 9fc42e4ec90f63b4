"""Matmuls scheduled as a user would schedule them: TVM's primitives and one intrinsic group."""

import tvm
from tvm import te

WARPS = 2


def product(a, b, acc_dtype, trans_a=False, trans_b=False, name="C"):
    (m, k), n = a.shape[:: -1 if trans_a else 1], b.shape[0 if trans_b else 1]
    r = te.reduce_axis((0, k), "r")

    def element(i, j):
        left, right = a[r, i] if trans_a else a[i, r], b[j, r] if trans_b else b[r, j]
        return te.sum(left.astype(acc_dtype) * right.astype(acc_dtype), r)

    return te.compute((m, n), element, name)


def tensorize_matmul(sch, name, group, *, decode=None, padding=0, skip=()):
    """A block's two warps share 32 columns of B, so barriers matter. Each has two rows of tiles.

    `decode` names the block that decodes B. `padding` lengthens the rows in shared memory.
    The roles in `skip` stay scalar loops.
    """
    block, lanes = sch.get_sblock(name), group.layouts["C"].lanes
    i, j, k = sch.get_loops(block)
    i0, i1, i2, i3 = sch.split(i, [None, WARPS, 2, group.shape[0]])
    j0, j1, j2 = sch.split(j, [None, 32 // group.shape[1], group.shape[1]])
    k0, k1, k2 = sch.split(k, [2, None, group.shape[2]])
    sch.reorder(i0, j0, i1, k0, k1, i2, j1, i3, j2, k2)
    sch.bind(sch.fuse(i0, j0), "blockIdx.x")
    sch.bind(i1, "threadIdx.y")

    moves = {}
    for number, operand in enumerate("AB"):
        if group.scopes["load"] != "global":
            if decode and operand == "B":
                copy = sch.get_sblock(decode)
                sch.set_scope(copy, 0, group.scopes["load"])
            else:
                copy = sch.cache_read(block, number, group.scopes["load"])
                sch.compute_at(copy, k0, preserve_unit_loops=True)
                _copy_together(sch, copy, lanes, padding)
        moves[operand] = sch.cache_read(block, number, "warp")
        sch.compute_at(moves[operand], k1, preserve_unit_loops=True)
    if decode:
        tensorize_decode(sch, sch.get_sblock(decode), group, k0)
    if group.scopes["store"] != "global":
        output = sch.cache_write(block, 0, group.scopes["store"])
    moves["C"] = sch.cache_write(block, 0, "warp")
    sch.reverse_compute_at(moves["C"], i1)
    if group.scopes["store"] != "global":
        sch.reverse_compute_at(output, i1)
        sch.bind(sch.split(sch.fuse(*sch.get_loops(output)[-2:]), [None, lanes])[1], "threadIdx.x")
    init = sch.decompose_reduction(block, k0)

    loops = {"init": sch.get_loops(init)[-2], "compute": i3}
    for (operand, move), role in zip(moves.items(), ("load_a", "load_b", "store"), strict=True):
        layout = group.layouts[operand]
        row, col = sch.get_loops(move)[-2:]
        rows, cols = (
            sch.split(row, [None, layout.shape[0]]),
            sch.split(col, [None, layout.shape[1]]),
        )
        sch.reorder(rows[0], cols[0], rows[1], cols[1])
        fragment = ("read" if operand == "C" else "write", 0)
        sch.transform_layout(move, fragment, layout.tiled_index_map)
        loops[role] = rows[1]
    for role, loop in loops.items():
        if role not in skip:
            sch.tensorize(loop, group[role])


def _copy_together(sch, copy, lanes, padding):
    # TVM moves int4 by the word.
    vector = 8 if sch.get(copy).writes[0].source.dtype == "int4" else 1
    elements = sch.fuse(*sch.get_loops(copy)[-2:])
    _, warp, lane, within = sch.split(elements, [None, WARPS, lanes, vector])
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    sch.vectorize(within)
    if padding:
        sch.storage_align(copy, 0, axis=-2, factor=32, offset=padding)


def tensorize_decode(sch, decode, group, k_loop=None):
    """Into shared memory within the matmul's kernel, or into global memory before it."""
    is_fused = group.scopes["load"] != "global"
    if is_fused:
        sch.compute_at(decode, k_loop, preserve_unit_loops=True)
    row, col = sch.get_loops(decode)[-2:]
    block, element = sch.split(col, [None, group.intrinsics["upcast"].count])
    sch.tensorize(element, group["upcast"])
    outer, warp, lane = sch.split(sch.fuse(row, block), [None, WARPS, group.layouts["C"].lanes])
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    if not is_fused:
        sch.bind(outer, "blockIdx.x")


def scheduled_matmul(group, in_dtype, acc_dtype, **options):
    """A function of (A, B, C), all 64 x 64."""
    a, b = (te.placeholder((64, 64), in_dtype, name) for name in "AB")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, b, product(a, b, acc_dtype)]))
    tensorize_matmul(sch, "C", group, **options)
    return sch.mod["main"]
