"""The parts, with the most valuable first."""

from benchmarks.gpu.running import Part
from benchmarks.gpu.sizes import SIZES

# The parts of a stage run side by side, so one that takes times has a stage to itself.
Stage = list[Part]
# They compile for minutes.
_SLOW_PEERS = ("kron_torch", "HeavyBall")
# A CUDA fault fails all the later tests of its process. Between them, these select every test once.
_TESTS = {
    "steps": "not suite and not compiled and not graph",
    "graphs": "not suite and not compiled and graph",
    "compiled": "not suite and compiled",
    "suite-stacked": "suite and stacked",
    "suite-alone": "suite and not stacked",
}


def measuring(name: str, limit: float, python: str, device: str, *arguments: object) -> Part:
    return Part(name, [python, "-m", "benchmarks.gpu.measure", device, *map(str, arguments)], limit)


def stages(python: str, device: str, peers: list[str], probability: float) -> list[Stage]:
    first, second = SIZES[device].layers

    def part(name: str, limit: float, *arguments: object) -> Part:
        return measuring(name, limit, python, device, *arguments)

    def kron(mode: str, width: int, limit: float = 45) -> Part:
        return part(f"kron-{mode}-{width}", limit, "kron", width, mode, probability)

    def eager(width: int) -> list[Part]:
        return [kron("plain", width), part(f"torch-{width}", 30, "torch", width), kron("captured", width)]

    pytest = [python, "-m", "pytest", "-v", "-p", "no:cacheprovider", "--tb=short", "-m", "gpu", "tests/gpu", "-k"]
    compiled = [("compiled", first), ("compiled", second), ("compiled+captured", first)]
    untimed = [Part(f"tests-{name}", [*pytest, selection], 170) for name, selection in _TESTS.items()]
    untimed.append(part("llama-suite", 170, "suite"))
    # torch keeps kernels on disk. So they are built here on all the cores, and the timed parts only load them.
    untimed += [
        part(f"build-{mode}-{width}-{precision}", 170, "build-kron", width, mode, precision)
        for mode, width in compiled
        for precision in ("float32", "bfloat16")
    ]
    untimed.append(part("build-training", 170, "training", "compiled", "untimed"))
    early = [part("training-plain", 30, "training", "plain"), *eager(first)]
    late = [kron(*compiled[0], 70), part("training-compiled", 45, "training", "compiled"), *eager(second)]
    late += [kron(*each, 70) for each in compiled[1:]]
    late += [
        part(f"{name}-{width}", 150 if name in _SLOW_PEERS else 50, "peer", width, name, probability)
        for name in sorted(peers, key=_SLOW_PEERS.__contains__)
        for width in (first, second)
    ]
    return [*([part] for part in early), untimed, *([part] for part in late)]
