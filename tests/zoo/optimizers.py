"""Optimizers as people write them, one for each way of being called."""

import pytorch_optimizer
import torch


class SharpnessAware(torch.optim.SGD):
    """It needs a gradient and then a closure, but without one it says nothing."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)

    @torch.no_grad()
    def step(self, closure=None):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        if closure and params:
            size = torch.nn.utils.get_total_norm([p.grad for p in params])
            starts = [p.clone() for p in params]
            for p in params:
                p += 0.05 * p.grad / size
            with torch.enable_grad():
                closure()
            for p, start in zip(params, starts):
                p.copy_(start)
        super().step()


class Hutchinson(torch.optim.SGD):
    """It differentiates the gradient on its third step, if that has a graph."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None and p.grad.requires_grad]
        if params and self.steps == 3:
            ones = [torch.ones_like(p) for p in params]
            products = torch.autograd.grad([p.grad for p in params], params, ones, materialize_grads=True)
            for p, product in zip(params, products):
                p.grad = p.grad.detach() / (1 + product.abs())
        super().step(closure)


class Polyak(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)

    def step(self, loss=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None and loss is not None):
            p.grad /= 1 + loss.item()
        super().step()


class Decays(torch.optim.SGD):
    """It moves the weights before it would call a closure, and needs none."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)

    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            p.data *= 0.95
        return super().step(closure)


def _wrapping(name):
    def make(params, lr=0.1):
        return getattr(pytorch_optimizer, name)(torch.optim.AdamW(params, lr))

    return make


WRAPPERS = {
    name: _wrapping(name) for name in ("Lookahead", "Magma", "OrthoGrad", "PCGrad", "ScheduleFreeWrapper", "TRAC")
}


def _wsam(model, lr=1e-2):
    return pytorch_optimizer.WSAM(model, model.parameters(), torch.optim.SGD, lr=lr)


# These need more than parameters and options, so a suite names a function.
BY_FUNCTION = WRAPPERS | {"WSAM": _wsam}
globals().update(BY_FUNCTION)
