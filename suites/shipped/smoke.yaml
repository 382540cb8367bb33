# A few seconds, to see that the installation works.
steps: 40
seeds: 2
problems:
  - rosenbrock
  - logistic_regression
optimizers:
  - {name: kron_whiten, lr: 0.03}
  - {name: kron_newton, lr: 0.3}
  - {name: adamw, lr: 0.03}
