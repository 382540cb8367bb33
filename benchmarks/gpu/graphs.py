"""Capturing a step in a CUDA graph."""

from collections.abc import Callable

import torch


def captured(step: Callable[[], object], warm_up: Callable[[], object], device: str) -> Callable[[], object]:
    """What replays `step`. The CPU has no graphs, so a rehearsal gets `step` itself."""
    if device == "cpu":
        warm_up()
        return step
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm_up()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay
