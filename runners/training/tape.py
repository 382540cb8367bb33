"""Taking a gradient by repeating the kernels of an earlier one, without modules, `vmap` or autograd.

The loss's Python runs only at first. So this is for built-in problems, whose loss depends on nothing but tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from psgd._harness import observing_kernels

# A batch's tensors → the loss, or one for each trial.
BatchLoss = Callable[[Sequence[Tensor]], Tensor]
# Kernels whose values reach Python, or that change the shape of a tensor.
_UNREPEATABLE = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view})


class _Place(int):
    """An index into the values that the calls make."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    # The position among the arguments, and the place, of each one that an earlier call makes.
    inputs: list[tuple[int, int]]
    outputs: list[int]
    # The places that no later call reads.
    spent: list[int]


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def _as_list(*items: Any) -> list[list[Any]]:
    return [list(items)]


class Tape:
    """The kernels that `function` calls. A tensor that it doesn't make is read where it is, with its present values.

    A chain of views becomes one, and only if a kernel uses it. `is_usable` is False if the tape may not repeat.
    """

    def __init__(self, function: Callable[[], Sequence[Tensor | None]]) -> None:
        self.is_usable = True
        self._calls: list[_Call] = []
        # For each place, the last call that needs it.
        self._last_call: list[int] = []
        # For the memory of each result, its dtype and the places of its views. The first is the result itself.
        self._made: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.dtype, dict[Any, int]]] = WeakKeyDictionary()
        with observing_kernels(self._record):
            results = function()
        self.is_usable &= bool(self._calls)
        (self._result,) = self._add(_as_list, results)
        for place, index in enumerate(self._last_call[: self._result]):
            self._calls[index].spent.append(place)

    def _add(self, function: Callable[..., Any], arguments: Sequence[Any], outputs: int = 1) -> list[int]:
        inputs = {i: place for i, x in enumerate(arguments) if (place := self._place_of(x)) is not None}
        places = list(range(len(self._last_call), len(self._last_call) + outputs))
        self._last_call += [len(self._calls)] * outputs
        for place in inputs.values():
            self._last_call[place] = len(self._calls)
        kept = [None if i in inputs else x for i, x in enumerate(arguments)]
        self._calls.append(_Call(function, kept, list(inputs.items()), places, []))
        return places

    def _is_made(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage() in self._made

    def _place_of(self, x: Any) -> int | None:
        """None for an argument that is the same at every play."""
        if isinstance(x, _Place):
            return x
        if isinstance(x, list | tuple) and any(map(self._is_made, x)):
            return self._add(_as_list, x)[0]
        if not self._is_made(x):
            return None
        dtype, views = self._made[x.untyped_storage()]
        self.is_usable &= x.dtype == dtype and not (x.is_conj() or x.is_neg())
        if (geometry := _geometry(x)) not in views:
            whole = _Place(next(iter(views.values())))
            (views[geometry],) = self._add(torch.as_strided, [whole, *geometry])
        return views[geometry]

    def _record(self, kernel: Any, arguments: Sequence[Any], options: Any, result: Any, writes: bool) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        self.is_usable &= _UNREPEATABLE.isdisjoint(kernel.tags) and not any(map(self._is_made, options.values()))
        self.is_usable &= all(x is None or (isinstance(x, Tensor) and x.layout is torch.strided) for x in results)
        if not self.is_usable:
            return
        given = {x.untyped_storage() for x in arguments if isinstance(x, Tensor)}
        are_new = [x is not None and x.untyped_storage() not in given for x in results]
        if writes or any(are_new):
            places = self._add(partial(kernel, **options) if options else kernel, arguments, len(results))
            for x, place in compress(zip(results, places), are_new):
                self._made[x.untyped_storage()] = x.dtype, {_geometry(x): place}

    @torch.inference_mode()
    def play(self) -> list[Any]:
        values: list[Any] = [None] * len(self._last_call)
        for function, arguments, inputs, outputs, spent in self._calls:
            filled = arguments.copy()
            for position, place in inputs:
                filled[position] = values[place]
            result = function(*filled)
            if type(result) is Tensor:
                values[outputs[0]] = result
            else:
                for place, x in zip(outputs, result or ()):
                    values[place] = x
            for place in spent:
                values[place] = None
        return values[self._result]


class TapedGradient:
    """It records the first batch, and keeps the tape only if that repeats autograd on the second, bit for bit."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._batch: list[Tensor] = []
        self._tape: Tape | None = None
        self._recorded_for: list[Any] | None = None
        self.is_proven = False

    def _by_autograd(self, loss: BatchLoss, batch: Sequence[Tensor]) -> list[Any]:
        with torch.enable_grad():
            value = loss(batch)
            return [value.detach(), *torch.autograd.grad(value.sum(), self._params, allow_unused=True)]

    def _results(self, loss: BatchLoss, batch: Sequence[Tensor]) -> list[Any]:
        form = [*((x.shape, x.dtype) for x in batch), *(p.data_ptr() for p in self._params)]
        if self._recorded_for is None:
            self._recorded_for, self._batch = form, [x.clone() for x in batch]
            self._tape = Tape(lambda: self._by_autograd(loss, self._batch))
        elif self._tape and self._tape.is_usable and form == self._recorded_for:
            for own, x in zip(self._batch, batch):
                own.copy_(x)
            played = self._tape.play()
            if self.is_proven:
                return played
            expected = self._by_autograd(loss, batch)
            self.is_proven = all(a is b or torch.equal(a, b) for a, b in zip(played, expected))
            self._tape = self._tape if self.is_proven else None
            return expected
        return self._by_autograd(loss, batch)

    def backward(self, loss: BatchLoss, batch: Sequence[Tensor]) -> Tensor:
        """Replaces the parameters' gradients, and returns the loss without a graph. `loss` must never change."""
        value, *found = self._results(loss, batch)
        # As after `backward`, each is new, has its parameter's layout, and may be changed outside inference mode.
        for p, gradient in zip(self._params, found):
            p.grad = None if gradient is None else torch.empty_like(p).copy_(gradient)
        return value
