"""Every private name of torch that the package uses, by subject. `names` says what happens when one is gone."""

# ruff: noqa: F401 (the names are gathered here for the rest of the package)

from .autograd import (
    Hooks,
    after_backward,
    applier,
    are_hooks_allowed,
    backward_pass_id,
    below_autograd,
    cast_source,
    current_saved_tensor_hooks,
    dispatched_applier,
    is_foreign_function,
    is_torchs_view,
    pop_hooks,
    primal,
    push_hooks,
    top_hooks,
    without_autograd,
)
from .checkpoints import (
    Checkpoint,
    checkpoint_of,
    enclosing_checkpoints,
    is_recomputation_hook,
    is_recomputing,
    is_stopping_recomputation,
    is_under_checkpoint_hooks,
    reentrant_checkpoints,
)
from .dynamo import dynamo_callback, hidden_from_dynamo, show_functions_to_dynamo, skipped_by_dynamo
from .memory import address_of, can_clone_lazily, is_graph_retained, lazy_clone, quick_allocator
from .modes import (
    FakeTensorMode,
    FunctionalTensorMode,
    TorchDispatchMode,
    autocast_types,
    count_dispatch_modes,
    is_asked_by_torchscript,
    is_checkpointing_selectively,
    is_jit_tracing,
    is_making_a_dtensor,
    is_making_a_graph,
    is_redefining,
    is_running,
    is_transforming,
    is_watched,
    lacks_onnx_translation,
    may_have_tangents,
    pop_dispatch_mode,
    push_dispatch_mode,
    without_modes,
)
from .modules import (
    CALL_WITH_HOOKS,
    COMPILED_CALL,
    INNER_CALL,
    QUIET_FUNCTIONS,
    REGISTRIES,
    has_global_hooks,
    has_legacy_backward_hook,
    has_torchs_inner_call,
    hooks_in,
    is_torchs_own,
)
from .operators import Effects, OpOverload, autocast_devices, effects_of, native_functions, written_by
from .pytree import tree_map, tree_map_only
from .tensors import (
    MISALIGNED,
    PLAIN_TYPES,
    are_plain,
    as_subclass,
    base_of,
    escapes_matcher,
    guard_for,
    is_direct,
    is_legacy_batched,
    is_stand_in,
    is_view,
    matcher,
    shares_storage,
    version_of,
)
