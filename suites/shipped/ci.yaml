# The project's own regression gate: every PSGD class and geometry, Apollo and AccSGD, in under 2 minutes.
steps: 150
seeds: 16
schedule: cosine
problems:
  - {name: quadratic, size: 4, condition: 1e3, noise: 0.001}
  - {name: logistic_regression, dataset: breast_cancer, steps: 40}
  - {name: rosenbrock, dim: 4, optimizers: {kron_whiten: {preconditioner_max_skew: inf}}}  # Here momentum matters.
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}}
  - {name: kron_newton, sweep: {dQ: all}}
  - {name: dense_newton, sweep: {dQ: all}}
  - kron
  - lra_whiten
  - lra_newton
  - apollo
  - accsgd
tuning: {seeds: 4}
tolerances: {speed: 0.75}  # The baseline is checked on other processors.
