"""The arrays that every kernel takes, and the name under which it keeps its result."""

from jaxtyping import Array, Float

type Queries = Float[Array, "batch time kv_head group size"]
type Keys = Float[Array, "batch time kv_head size"]
type Cached = Float[Array, "slot kv_head capacity size"]
type Patches = Float[Array, "batch frame patch head size"]

ATTENDED = "attended"  # A remat policy that saves this name need not attend again.
CACHE_PAGE = 512  # A decoding kernel's cache holds a multiple of this many tokens.
