# DenseNewton against L-BFGS, with and without noise. Their steps differ in cost: compare evaluations and seconds.
seeds: 8
steps: 500
schedule: cosine
x-exact: &exact {dtype: float64, target: 1e-8, eval_every: 2, optimizers: {lbfgs: {lr: 1}}}
problems:
  - {<<: *exact, name: rosenbrock}
  - {<<: *exact, name: quadratic, label: exact quadratic, structure: full, condition: 1e6, noise: 0, steps: 2000}
  - {<<: *exact, name: tensor_decomposition}
  - {name: quadratic, label: noisy quadratic, structure: full, condition: 1e6, dtype: float64}
  - {name: logistic_regression, dataset: digits, steps: 300}
optimizers:
  - {name: dense_newton, tune: {lr: {log: [0.01, 1], points: 5}, lr_preconditioner: [0.3, 1]}}
  - {name: lbfgs, tune: {lr: {log: [0.01, 1], points: 5}, history_size: [20, 100]}}
