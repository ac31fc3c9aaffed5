"""The casts before a matrix product, a convolution or attention. None of this changes a bit of forward.

    h = norm(x); q(h); k(h); v(h)      Autocast's cast is the last step of h's run, and is made once for the three.
    a(x.float()); b(x.float())         Equal casts are one tensor.
    a(x.float())                       Under autocast, a reads the 16-bit x, or one copy of it.

So a value may be read without ever being computed. The program can still hook it or differentiate by it afterwards. It
therefore gets a *stand-in*: a tensor without memory that has its place in autograd's graph, and that takes its values
if they are ever needed.
"""

from __future__ import annotations

import copy
import weakref
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import autocast_devices, base_of
from .._ops import SPELLINGS
from .._ops.casts import cast
from .._record.handles import Handle
from .._record.signatures import Callee, Signature
from .._runtime.readers import Mailbox, alias, mailbox_of, without_memory
from .._runtime.recompute import MAX_DEPTH
from .._runtime.recompute.saved import Reader, Saved, Shared
from .claims import ANY, PUBLIC, private_handle, thread
from .dropping import Origin
from .recorder import Recorder

AUTOCASTS_CAST = Callee(Tensor.to, SPELLINGS[Tensor.to])
_NOT_NARROWED = "embedding", "bilinear"
_SHARED_CASTS = 2  # each keeps its memory until others push it out


@lru_cache(maxsize=256)
def devices_that_narrow(product: str) -> tuple[str, ...]:
    """The types of device on which autocast gives this product 16-bit operands."""
    return () if product in _NOT_NARROWED else autocast_devices(product) or autocast_devices(f"{product}.input")


class SharedCast(NamedTuple):
    """What the readers of one value get."""

    key: Any  # the tensor or the handle that it is a cast of. It is held, so that its id stays its own.
    source: Tensor  # what their gradients go to, in the end
    values: Tensor
    mailbox: Mailbox | None
    origin: Origin | None  # of the values

    @property
    def mailboxes(self) -> tuple[Mailbox, ...]:
        return (self.mailbox,) if self.mailbox else ()


def _mailbox(handle: Handle, tensor: Tensor) -> Mailbox | None:
    if handle.claims >= PUBLIC:
        return None
    mailbox = mailbox_of(tensor)
    if mailbox is not None:
        handle.mailbox = mailbox  # `real` closes it
    return mailbox


def _remember(recorder: Recorder, dtype: torch.dtype, shared: SharedCast) -> SharedCast:
    casts = recorder.shared_casts
    if len(casts) >= _SHARED_CASTS:
        del casts[next(iter(casts))]
    casts[id(shared.key), dtype] = shared
    return shared


def _cast_again(source: Saved, dtype: torch.dtype) -> list[Tensor]:
    return [source.read().detach().to(dtype)]


def _origin_of_cast(origin: Origin | None, source: Tensor, values: Tensor) -> Origin | None:
    saved = origin and origin.depth < MAX_DEPTH and origin.saved_as(source)
    if not (origin and saved):
        return None
    remake = Shared(partial(_cast_again, saved, values.dtype))
    return Origin(
        values, partial(Reader, remake), origin.depth + 1, origin.remake_bytes + source.nbytes + values.nbytes
    )


def _origin_of_alias(origin: Origin, tensor: Tensor) -> Origin:
    """An alias has a base of its own."""
    own = copy.copy(origin)
    own.base = weakref.ref(base_of(tensor))
    origin.was_dropped = True  # the report counts the first reader's
    return own


def _cast_of_tensor(
    recorder: Recorder, handle: Handle, tensor: Tensor, dtype: torch.dtype, is_round_trip: bool = False
) -> SharedCast:
    """`handle` is the tensor's, or the tape's NO_HANDLE."""
    is_same_type = dtype == tensor.dtype
    shared = recorder.shared_casts.get((id(tensor), dtype))
    if shared is not None and (is_round_trip or not is_same_type):
        return shared
    # After a round trip torch keeps a copy, so the program may still write to the original.
    needs_copy = is_round_trip and torch.is_grad_enabled() and not recorder.is_out_of_reach(handle)
    if is_same_type and not needs_copy:
        return SharedCast(tensor, tensor, tensor, _mailbox(handle, tensor), handle.origin)
    values = tensor.detach().to(dtype, copy=True)
    origin = _origin_of_cast(handle.origin, tensor, values)
    return _remember(recorder, dtype, SharedCast(tensor, tensor, values, _mailbox(handle, tensor), origin))


def _fused_cast(recorder: Recorder, handle: Handle, dtype: torch.dtype) -> Handle | SharedCast | None:
    """Records the cast as a step after this one. It is a plain handle if this is the value's only reader."""
    signature, _ = AUTOCASTS_CAST.look_up(recorder.modes, (handle, dtype), None)
    if type(signature) is not Signature:
        return None
    narrowed = recorder.record_cast(signature, handle)
    if handle.claims == ANY:
        handle.claims = 0
        return narrowed
    narrowed.claims = 0
    # A stand-in's gradient may have to pass through the cast's type, and float16 lacks the range for that.
    tensor = recorder.force(narrowed) if dtype == torch.float16 else recorder.force_past(handle, narrowed)
    if handle.tensor is not None:  # the run was cut there after all
        shared = SharedCast(handle.tensor, handle.tensor, tensor, _mailbox(handle, handle.tensor), narrowed.origin)
    else:
        shared = SharedCast(handle, tensor, tensor, _mailbox(narrowed, tensor), narrowed.origin)
    return _remember(recorder, dtype, shared)


def _stand_in(recorder: Recorder, handle: Handle, shared: SharedCast) -> tuple[Tensor, Mailbox]:
    """With a mailbox that nothing is posted to. Readers skip the stand-in until that is closed."""
    if id(handle) not in recorder.stand_ins:
        is_cast_itself = shared.values.dtype == handle.dtype and shared.values is not shared.source
        # With `data`, each has a version of its own, as the casts would.
        values = shared.values.data if is_cast_itself else without_memory(shared.values, handle.dtype)
        handle.mailbox = Mailbox()
        recorder.add_stand_in(handle, alias(shared.source, values, shared.mailboxes))
    return recorder.stand_ins[id(handle)][1], handle.mailbox


def _for_one_reader(recorder: Recorder, handle: Handle, shared: SharedCast) -> Handle:
    handle.claims -= ANY
    mailboxes = shared.mailboxes
    may_be_seen = handle.tensor is None and (handle.claims or id(handle) in recorder.stand_ins)
    if not (may_be_seen and shared.source.requires_grad and recorder.needs_stand_ins):
        tensor = alias(shared.source, shared.values, mailboxes)
    else:
        tensor, gate = _stand_in(recorder, handle, shared)
        if tensor.dtype != shared.values.dtype:
            tensor = alias(tensor, shared.values, mailboxes and (gate, *mailboxes))
    reader = private_handle(tensor)
    if shared.origin is not None and not shared.origin.is_lost:
        reader.origin = _origin_of_alias(shared.origin, tensor)
    return reader


def may_be_cast(recorder: Recorder, value: Any) -> bool:
    """A quick test of whether `as_read_by_product` has anything to do."""
    if recorder.is_autocasting or type(value) is not Handle:
        return recorder.is_autocasting
    return value.signature.kind.ops[0] is cast if value.tensor is None else value.mailbox is not None


def as_read_by_product(value: Any, narrowing_devices: tuple[str, ...]) -> Any:
    """What a product is to get in the place of this operand, on which it has an ANY claim."""
    recorder = thread.recorder
    is_tensor = type(value) is Handle or (type(value) is Tensor and recorder.is_replay)
    modes = is_tensor and (recorder.modes or recorder.read_modes())
    if not modes or value.is_nested or value.layout is not torch.strided or not value.dtype.is_floating_point:
        return value
    if recorder.is_hidden:  # a selective checkpoint counts autocast's own casts, and both passes must show it the same
        return value
    own = dtype = value.dtype
    if own != torch.float64 and value.device.type in narrowing_devices:
        dtype = modes.autocast_dtype(value.device) or own
    if type(value) is Tensor:  # only in this pass of a checkpoint has other code had it
        return value if dtype == own else _fused_cast(recorder, private_handle(value), dtype) or value

    if value.tensor is not None:
        if dtype == own and value.mailbox is None:  # with one, this reader posts as the earlier ones do
            return value
        if dtype != own and recorder.is_replay:  # forward may have had it pending
            return _fused_cast(recorder, private_handle(value.tensor), dtype) or value
        return _for_one_reader(recorder, value, _cast_of_tensor(recorder, value, value.tensor, dtype))

    source = recorder.computed_operand(value) if value.signature.kind.ops == (cast,) else None
    if source is not None:
        handle, tensor = source
        is_exact = tensor.is_floating_point() and (dtype == own or torch.promote_types(tensor.dtype, own) == own)
        if is_exact:
            return _for_one_reader(
                recorder, value, _cast_of_tensor(recorder, handle, tensor, dtype, is_round_trip=True)
            )
    if dtype == own:
        return value
    shared = recorder.shared_casts.get((id(value), dtype)) or _fused_cast(recorder, value, dtype)
    if type(shared) is SharedCast:
        return _for_one_reader(recorder, value, shared)
    return shared or value
