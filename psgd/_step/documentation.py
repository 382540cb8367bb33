"""The arguments that the PSGD classes share, explained once for all their docstrings."""

import inspect
import re
import textwrap
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)
_SHARED = {
    "params_with_grad": "the parameters, or groups of them. It may also be given as `params`.",
    "lr": "the learning rate.",
    "lr_params": "the original's name for `lr`. Give only one of them.",
    "momentum": "β in m ← βm + (1 − β)g. At 0 there is no momentum.",
    "nesterov": "use βm + (1 − β)g in place of the new m.",
    "coast": "bring each row, column or expert to rest when its own gradient stops. Otherwise the momentum that is "
    "left keeps it at full speed for long.",
    "weight_decay": "decoupled, as in AdamW: p ← (1 − lr·weight_decay)·p.",
    "lr_preconditioner": "the normalised rate at which Q is fitted. At 1, a fit is a full step.",
    "betaL": "how slowly the estimate L that normalises a fit decays. At 0, each fit is scaled by its own sample.",
    "damping": "the noise added before a fit, which keeps P below 1/damping.",
    "preconditioner_update_probability": "the share of steps that fit Q, or a function of the step that gives it.",
    "preconditioner_init_scale": "Q starts as this times I. None sets it from the first derivatives.",
    "preconditioner_max_size": "an axis that is longer than this gets a diagonal factor.",
    "preconditioner_max_skew": "an axis gets a diagonal factor if a dense one would have over this many times the "
    "tensor's entries.",
    "preconditioner_dtype": "that of Q. None is the parameters' dtype, but float32 for float16.",
    "rank_of_approximation": "the columns of U and V. At most n − 1 are used, for n parameters.",
    "max_parameters": "a group with more parameters is refused.",
    "whiten_grad": "True whitens the gradient, and False the momentum.",
    "grad_clip_max_amp": "the limit on the RMS of an update, in units of `lr`, or a pair of limits on its RMS and on "
    "each entry. `inf` turns clipping off.",
    "grad_clip_max_amps": "another way to give that pair.",
    "grad_clip_max_norm": "the limit on the norm of the whole update, in units of `lr`. None is 2√n for n "
    "parameters, which is an RMS of 2. `inf` turns clipping off.",
    "exact_hessian_vector_product": "True differentiates twice, and False takes a finite difference of two gradients.",
    "dQ": "the geometry in which Q is fitted: one of `psgd.geometries()`.",
    "update_preconditioner_first": "False fits Q after the step, so that P doesn't depend on the gradient it acts on.",
    "master_weights": "keep float32 copies of half-precision parameters, so that small steps add up.",
    "merge_dims": 'True treats a tensor of three or more axes as a matrix of its first axis by the rest, and "auto" '
    "only one of four or more, such as a convolution's.",
    "block_size": 'cut every axis into pieces of this length, each block with its own Q. "auto" cuts only an axis '
    "whose dense factor would be longer than 1,024, and None cuts nothing.",
    "shard": "under DistributedDataParallel, share the work and the state out among the ranks.",
    "compile": "run the step as compiled kernels.",
    "capturable": "make a step that a CUDA graph can capture.",
    "seed": "of the optimizer's own noise. None follows `torch.manual_seed`.",
}


def explains_arguments(cls: _Class) -> _Class:
    """End the class's docstring with all its arguments, in order. Its own section `Args` adds to the shared ones."""
    if cls.__doc__:  # `python -OO` drops docstrings.
        summary, _, section = inspect.cleandoc(cls.__doc__).partition("\n\nArgs:")
        own = [" ".join(item.split()).partition(": ") for item in re.split(r"\n {4}(?=\w)", section)[1:]]
        meanings = _SHARED | {name: meaning for name, _, meaning in own}
        lines = [
            textwrap.fill(f"{name}: {meanings[name]}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name in inspect.signature(cls).parameters
            if name in meanings
        ]
        cls.__doc__ = "\n".join([summary, "", "Args:", *lines])
    return cls
