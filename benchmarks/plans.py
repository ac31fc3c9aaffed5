"""Plans hold loaded kernels, so they must go when the tuning or the loader is changed."""

from torch_nvops._dispatch import plan as pointwise
from torch_nvops._fill import plan as fill
from torch_nvops._maxout import plan as maxout


def forget_plans() -> None:
    pointwise.forget_plans()
    for cache in (maxout._cached_plan, fill._random_plan, fill._linspace_plan):
        cache.cache_clear()
