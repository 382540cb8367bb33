"""The exponents of `accsgd_scaling` for the expected loss, with no sampling: python -m benchmarks.expected_loss"""

from itertools import product

import numpy as np

GRID = np.linspace(0.05, 0.95, 10)
CONDITIONS = 2.0 ** np.arange(4, 13)


def rate(condition: float, lr: float, momentum: float, nesterov: bool) -> float:
    """−log of the spectral radius of the map of the second moments Sᵢ = E[zᵢzᵢᵀ], for zᵢ = (xᵢ, mᵢ), (2, 2).

    A step is zᵢ ← Azᵢ + u·gᵢ, where gᵢ has the mean λᵢxᵢ and the variance λᵢ²xᵢ² + λᵢ Σⱼ λⱼxⱼ².
    """
    variances = np.array([1, 1 / condition])
    a = np.array([[1, -lr * momentum * (momentum if nesterov else 1)], [0, momentum]])
    u = np.array([-lr * (1 + momentum * nesterov), 1])
    moments = np.zeros((2, 4, 2, 4))
    for i, variance in enumerate(variances):
        mean_step = a + np.outer(u, [variance, 0])
        moments[i, :, i] = np.kron(mean_step, mean_step)
        moments[i, :, :, 0] += np.outer(np.kron(u, u), variance * variances * (1 + np.eye(2)[i]))
    return -np.log(abs(np.linalg.eigvals(moments.reshape(8, 8))).max())


if __name__ == "__main__":
    for name, nesterov in (("heavy ball", False), ("Nesterov", True)):
        best = [max(rate(condition, *setting, nesterov) for setting in product(GRID, GRID)) for condition in CONDITIONS]
        print(f"{name}: {np.polyfit(np.log(CONDITIONS), -np.log(best), 1)[0]:.3f}")
