"""Taking a gradient by repeating the kernels of an earlier one, without modules, `vmap` or autograd.

Python runs only while the tape is recorded. So this is for built-in problems, whose loss depends on nothing but tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from psgd._harness import observing_kernels

# A batch's tensors → the loss, or one for each trial.
BatchLoss = Callable[[Sequence[Tensor]], Tensor]
_VALUES_REACH_PYTHON = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


class _Slot(NamedTuple):
    """The place of a kernel's result, and the arguments of `as_strided` if it is a view of that."""

    place: int
    view: tuple[Any, ...] | None


class _Call(NamedTuple):
    kernel: Any
    arguments: list[Any]
    options: dict[str, Any]
    # Which arguments are slots, or lists that may have some.
    open_positions: list[int]
    result_places: list[int | None]
    last_used: list[int]


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def _filled(argument: Any, values: list[Any]) -> Any:
    if type(argument) is _Slot:
        return values[argument.place].as_strided(*argument.view) if argument.view else values[argument.place]
    return [_filled(item, values) for item in argument] if type(argument) is list else argument


class Tape:
    """The kernels that `function` calls. A tensor that it doesn't make is read in place, so it may be written to.

    Views cost nothing until a kernel uses them. `is_usable` is False if another call might need other kernels.
    """

    def __init__(self, function: Callable[[], Sequence[Tensor | None]]) -> None:
        self.is_usable = True
        self._calls: list[_Call] = []
        self._made: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._forms: list[tuple[torch.dtype, tuple[Any, ...]]] = []
        self._last_call: dict[int, int] = {}
        with observing_kernels(self._record):
            results = function()
        self._results = self._traced(results)
        for place, index in self._last_call.items():
            if index < len(self._calls):
                self._calls[index].last_used.append(place)
        self.is_usable &= bool(self._calls)

    def _traced(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._traced, value))
        if not isinstance(value, Tensor) or (place := self._made.get(value.untyped_storage())) is None:
            return value
        dtype, geometry = self._forms[place]
        self.is_usable &= value.dtype == dtype and not (value.is_conj() or value.is_neg())
        self._last_call[place] = len(self._calls)
        return _Slot(place, None if _geometry(value) == geometry else _geometry(value))

    def _new_place(self, x: Tensor | None, given: list[torch.UntypedStorage]) -> int | None:
        if x is None or any(x.untyped_storage() is storage for storage in given):
            return None
        place = self._made[x.untyped_storage()] = len(self._forms)
        self._forms.append((x.dtype, _geometry(x)))
        self._last_call[place] = len(self._calls)
        return place

    def _record(
        self, kernel: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any, writes: bool
    ) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        self.is_usable &= _VALUES_REACH_PYTHON.isdisjoint(kernel.tags)
        self.is_usable &= all(x is None or (isinstance(x, Tensor) and x.layout is torch.strided) for x in results)
        self.is_usable &= not any(isinstance(x, Tensor) for x in options.values())
        if not self.is_usable:
            return
        given = [x.untyped_storage() for x in arguments if isinstance(x, Tensor)]
        places = [self._new_place(x, given) for x in results]
        if writes or any(place is not None for place in places):
            traced = self._traced(arguments)
            positions = [i for i, x in enumerate(traced) if type(x) in (_Slot, list)]
            self._calls.append(_Call(kernel, traced, options, positions, places, []))

    @torch.inference_mode()
    def play(self) -> list[Any]:
        values: list[Any] = [None] * len(self._forms)
        for kernel, arguments, options, open_positions, result_places, last_used in self._calls:
            filled = arguments.copy()
            for i in open_positions:
                filled[i] = _filled(filled[i], values)
            result = kernel(*filled, **options)
            for place, x in zip(result_places, result if isinstance(result, list | tuple) else [result]):
                if place is not None:
                    values[place] = x
            for place in last_used:
                values[place] = None
        return _filled(self._results, values)


class TapedGradient:
    """It records the first batch, and keeps the tape only if that repeats autograd on the second, bit for bit."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._gradients = [torch.empty_like(p) for p in params]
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
        """Replaces the parameters' gradients, and returns the loss without a graph. `loss` is the same in every call."""
        value, *found = self._results(loss, batch)
        # A copy has the parameter's layout, as after `backward`, and may be changed outside inference mode.
        for p, kept, gradient in zip(self._params, self._gradients, found):
            p.grad = None if gradient is None else kept.copy_(gradient)
        return value
