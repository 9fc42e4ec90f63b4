"""The group of a tile whose fragments lie in one warp's registers: mma.sync's or MFMA's."""

from ..descriptions.arguments import require_one_of
from ..descriptions.mma import MmaTile
from .fragments import Fragment
from .group import GroupRequest, IntrinGroup
from .intrinsic import Intrinsic
from .mma import Compute, Fill
from .transfers import MEMORY_SCOPES, Load, Store


def check_scopes(request: GroupRequest) -> None:
    """Raise ValueError for a scope that fragments cannot be moved from or to."""
    require_one_of("load_scope", request.load_scope, MEMORY_SCOPES)
    require_one_of("store_scope", request.store_scope, MEMORY_SCOPES)


def tile_group(tile: MmaTile, request: GroupRequest, upcast: Intrinsic | None) -> IntrinGroup:
    """The five roles of a tile, and the target's upcast if the request has a weight."""
    load_a = Load(tile, "A", request.load_scope, request.trans_a)
    load_b = Load(tile, "B", request.load_scope, request.trans_b)
    store = Store(tile, "C", request.store_scope)
    intrinsics: dict[str, Intrinsic] = {
        "init": Fill(tile),
        "load_a": load_a,
        "load_b": load_b,
        "compute": Compute(tile),
        "store": store,
    }
    if upcast:
        intrinsics["upcast"] = upcast
    return IntrinGroup(
        intrinsics,
        tile.shape,
        {move.operand: Fragment.of(move.layout) for move in (load_a, load_b, store)},
        {"load": request.load_scope, "fragment": "warp", "store": request.store_scope},
    )
