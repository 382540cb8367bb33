"""A contestant within a script's process, built as for any other trial."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import is_dtensor, local, whole_tensor
from psgd_bench.runners.optimizers.combined import parts_of, rate_places
from psgd_bench.runners.optimizers.conventions import construct, steps_on_shards, takes_model
from psgd_bench.runners.optimizers.extremes import diverging_on_overflow
from psgd_bench.runners.optimizers.grouping import Parameters, assemble
from psgd_bench.runners.scripts.journal import Orders
from psgd_bench.runners.scripts.outline import roles_in
from psgd_bench.runners.training.building import (
    Stream,
    group_arguments,
    may_draw,
    optimizer_arguments,
    seed_everything,
    stream_seed,
)
from psgd_bench.runners.training.parts import load_classes
from psgd_bench.suites import plugins
from psgd_bench.suites.draws import Draws


class Contestant:
    """For some of a model's parameters. One that can't step on FSDP2's shards gets whole copies, on every rank."""

    def __init__(self, orders: Orders, model: nn.Module, params: list[Tensor]) -> None:
        # So the script draws the same batches beside any optimizer.
        self._noise = Draws(stream_seed(orders.trial.optimizer_seed, Stream.NOISE))
        with self._noise.in_force():
            self.optimizer = self._built(orders, model, params)
        self.parts, self._params = parts_of(self.optimizer), [self.copies.get(p, p) for p in params]
        self._places = [(holder, key, holder[key]) for part in self.parts for holder, key in rate_places(part)]

    def _built(self, orders: Orders, model: nn.Module, params: list[Tensor]) -> Any:
        assert orders.facts
        trial, wanted = orders.trial, set(params)
        for source in orders.imports:
            plugins.load_shared(source, orders.code)
        classes = load_classes(trial, orders.code)
        cls, self._draws = classes[trial.optimizer], may_draw(classes)
        needs_whole = not all(map(steps_on_shards, classes.values()))
        self.copies = {
            p: nn.Parameter(whole_tensor(p.detach()).clone()) for p in params if needs_whole and is_dtensor(p)
        }
        parameters = Parameters(model, roles_in(model, orders.facts.outline, trial.problem_options.get("roles", {})))
        is_all = wanted == set(parameters.trainable.values()) and not self.copies
        parameters.trainable = {name: self.copies.get(p, p) for name, p in parameters.trainable.items() if p in wanted}
        options, groups = optimizer_arguments(cls, trial.options, trial.optimizer_seed), group_arguments(trial, classes)
        seed_everything(stream_seed(trial.optimizer_seed, Stream.NOISE))
        if takes_model(cls) and is_all and not groups:
            return construct(cls, model, options)
        return assemble(parameters, cls, options, groups, trial.lr_scales)

    @torch.no_grad()
    def _gather(self) -> None:
        for p, copy in self.copies.items():
            copy.copy_(whole_tensor(p.detach()))
            copy.grad = None if p.grad is None else whole_tensor(p.grad.detach())

    @torch.no_grad()
    def _scatter(self) -> None:
        sharded: Any
        for sharded, copy in self.copies.items():
            from torch.distributed.tensor import distribute_tensor

            own_part = distribute_tensor(copy.detach(), sharded.device_mesh, sharded.placements, src_data_rank=None)
            local(sharded).copy_(local(own_part))

    def step(self, factor: float) -> None:
        for holder, key, rate in self._places:
            holder[key] = rate * factor
        if self.copies:
            self._gather()
        noise = self._noise.in_force() if self._draws else nullcontext()
        with noise, diverging_on_overflow(self.optimizer, self._params):
            self.optimizer.step()
        if self.copies:
            self._scatter()
