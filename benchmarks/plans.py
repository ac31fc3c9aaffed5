"""Plans hold loaded kernels, so they must go when the tuning or the loader is changed."""

from torch_nvops._api.fill import plan as fill
from torch_nvops._api.maxout import plan as maxout
from torch_nvops._runtime import plan as pointwise


def forget_plans() -> None:
    pointwise.forget_plans()
    for cache in (maxout._cached_plan, fill._random_plan, fill._linspace_plan):
        cache.cache_clear()
