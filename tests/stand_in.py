"""Stand-ins for a GPU: the `meta` device with its traffic counted, and a replay of operations for a CUDA graph."""

import contextlib
from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# CUDA takes a CPU tensor without axes as a number in elementwise operations, and nowhere else.
TAKE_NUMBERS = {aten.fill_, aten._foreach_mul_, aten.masked_fill_, aten.masked_fill, aten.where}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
ALLOCATING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.detach}


def tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


class Traffic(TorchDispatchMode):
    """Counts `kernels`, `reads` and `uploads`, and raises where CUDA would for mixed devices. Reads give ones."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, kind, given = dict(options or {}), function.overloadpacket, tensors((arguments, options))
        on_device, on_host = ([x for x in given if x.is_meta == side] for side in (True, False))
        target = options.get("device")
        if on_device and kind in (aten._local_scalar_dense, aten.item, aten.is_nonzero):
            self.counts["reads"] += 1
            return torch.ones((), dtype=given[0].dtype).item()
        if on_device and kind in (aten._to_copy, aten.to) and "cpu" in map(str, [target, *arguments[1:2]]):
            self.counts["reads"] += 1
            return torch.ones(given[0].shape, dtype=options.get("dtype") or given[0].dtype)
        if on_device and kind is aten.nonzero:
            self.counts["reads"] += 1
            return given[0].new_zeros(1, given[0].ndim, dtype=torch.int64)
        if "generator" in options and (on_device or str(target) == "meta"):
            options["generator"] = None
        result = function(*arguments, **options)
        if not (on_device or any(x.is_meta for x in tensors(result))):
            return result
        if kind is aten.lift_fresh or (on_host and kind in (aten._to_copy, aten.to, aten.copy_, *INDEXING)):
            assert kind not in (aten.copy_, *INDEXING) or given[0].is_meta, f"{function} into a CPU tensor"
            self.counts["uploads"] += 1
        elif on_host:
            takes_numbers = torch.Tag.pointwise in function.tags or kind in TAKE_NUMBERS
            assert takes_numbers and all(x.ndim == 0 for x in on_host), f"{function} mixes devices"
        if not function.is_view and kind not in ALLOCATING:
            self.counts["kernels"] += 1
        return result


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        """There are none for `meta`."""


@contextlib.contextmanager
def on_meta(monkeypatch):
    monkeypatch.setattr(torch, "Generator", _Generator)
    monkeypatch.setattr(Tensor, "tolist", lambda x: torch._C.TensorBase.tolist(x.cpu() if x.is_meta else x))
    with Traffic() as traffic:
        yield traffic.counts


class Replay(TorchDispatchMode):
    """Runs what it has recorded again on the same tensors, with no Python between them."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function.namespace == "profiler":  # It marks each step for torch's profiler, on the host.
            return result
        assert result is None or tensors(result), f"{function} reads from the device"
        self._calls.append((function, arguments, options or {}, tensors(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        for function, arguments, options, recorded in self._calls:
            for old, new in zip(recorded, tensors(function(*arguments, **options))):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
