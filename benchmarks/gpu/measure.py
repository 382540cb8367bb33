"""A part's own process: python -m benchmarks.gpu.measure DEVICE WHAT ...

Each imports only what it needs, so that a module which is broken fails no others.
"""

import faulthandler
import signal
import sys


def main(device: str, *arguments: str) -> None:
    match arguments:
        case ["machine"]:
            from benchmarks.gpu import machine

            machine.describe(device)
        case ["suite"]:
            from benchmarks.gpu import suite

            suite.run(device)
        case ["training", mode, *untimed]:
            from benchmarks.gpu import training

            training.passes(device, mode, is_timed=not untimed)
        case _:
            _step(device, *arguments)


def _step(device: str, what: str, width: str, *arguments: str) -> None:
    from benchmarks.gpu import steps

    match [what, *arguments]:
        case ["torch"]:
            steps.torchs(device, int(width))
        case ["kron", mode, probability]:
            steps.kron(device, int(width), mode, float(probability))
        case ["build-kron", mode, precision]:
            steps.build_kron(device, int(width), mode, precision)
        case ["peer", name, probability]:
            steps.peers(device, int(width), name, float(probability))
        case _:
            raise SystemExit(f"There is no such part: {what} {' '.join(arguments)}")


if __name__ == "__main__":
    faulthandler.register(signal.SIGINT, chain=True)  # It shows a hang outside Python too.
    main(*sys.argv[1:])
