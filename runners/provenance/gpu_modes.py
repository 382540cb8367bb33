"""torch's switches for how a GPU rounds, and in which order it sums. They hold for a whole process."""

import os
import warnings
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

_ATTENTION_GRADIENTS = (
    "aten::_scaled_dot_product_flash_attention_backward",
    "aten::_scaled_dot_product_efficient_attention_backward",
)
_cudnn: Any = torch.backends.cudnn
# The switches as we set them, under None, and as each problem's last trial left them.
_known: dict[str | None, list[Any]] = {}


def _switches() -> list[Any]:
    cuda = torch.backends.cuda
    return [
        *(each.fp32_precision for each in (cuda.matmul, _cudnn.conv, _cudnn.rnn)),
        *(_cudnn.enabled, _cudnn.deterministic, _cudnn.benchmark, torch.get_deterministic_debug_mode()),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    ]


def _strictly(kernel: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode and "error")  # A problem may have switched determinism off.
    try:
        return kernel.call_boxed(keys, *arguments, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)


@cache  # The kernels are replaced for as long as the library lives.
def _make_strict(operations: tuple[str, ...], backend: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in operations:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # This torch may lack the kernel.
            strict = partial(_strictly, torch.library.get_kernel(name, backend))
            library.impl(name, strict, backend, with_keyset=True, allow_override=True)
    return library


def _sum_in_order() -> None:
    """The strict mode would fail a model that has any operation without a deterministic kernel.

    The mode that only warns leaves attention's backward pass as it is, so that alone runs in the strict one.
    """
    torch.set_deterministic_debug_mode("warn")  # `use_deterministic_algorithms` would import the compiler.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # It would be timed.
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its backward pass has no deterministic form.
    _make_strict(_ATTENTION_GRADIENTS, "CUDA")


def make_gpu_exact() -> None:
    """By torch's defaults, float32 convolutions are rounded to TF32, and a run doesn't repeat.

    A compiled model still need not repeat. A script has a process of its own, which these switches don't reach.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Products are exact by default, and their older switch would override a problem's `fp32_precision`.
    _cudnn.allow_tf32, _cudnn.deterministic, _cudnn.benchmark = False, True, False
    if torch.cuda.device_count():
        _sum_in_order()
    _known[None] = _switches()


def follow_chosen_precision() -> None:
    """After a user's code. `cudnn.flags` raises if the older switch, which we turned off, contradicts the newer."""
    kinds = (_cudnn.conv, _cudnn.rnn)
    if {kind.fp32_precision for kind in kinds} - {"none"} == {"tf32"}:
        _cudnn.allow_tf32 = True
        for kind in kinds if _cudnn.fp32_precision == "tf32" else ():
            kind.fp32_precision = "none"  # So it goes on following the general switch.


def note_left_by(problem: str) -> None:
    _known[problem] = _switches()


def may_be_anothers(problem: str) -> bool:
    """Whether they are neither ours nor as that problem had them."""
    return _switches() != _known.get(problem, _known.get(None))


def in_words() -> str:
    kinds = {"products": torch.backends.cuda.matmul, "convolutions": _cudnn.conv}
    rounded = [name for name, backend in kinds.items() if backend.fp32_precision == "tf32"]
    repeats = _cudnn.deterministic and not _cudnn.benchmark
    return (f"TF32 {' and '.join(rounded)}" if rounded else "no TF32") + ", deterministic cuDNN" * repeats
