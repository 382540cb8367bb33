# The project's own regression gate: every PSGD class and geometry, Apollo and AccSGD, in under 2 minutes.
steps: 120
seeds: 16
schedule: cosine
problems:
  - {name: quadratic, size: 4, condition: 1e3, noise: 0.001}
  - logistic_regression
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}}
  - {name: kron_newton, sweep: {dQ: all}}
  - {name: dense_newton, sweep: {dQ: all}, max_parameters: 100}
  - lra_whiten
  - lra_newton
  - apollo
  - accsgd
tuning: {seeds: 4}
