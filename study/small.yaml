# The seven geometries against six baselines on two small problems. Everyone tunes lr and one more setting.
seeds: 16
schedule: cosine
warmup: 20
x-betas: &betas [[0.9, 0.9], [0.9, 0.99], [0.95, 0.999]]
problems:
  - name: rosenbrock
    steps: 500
    dtype: float64
    target: 1e-8
    optimizers:
      # By default Kron is diagonal on a vector, where most geometries coincide.
      kron_whiten: {preconditioner_max_skew: inf}
      kron_newton: {preconditioner_max_skew: inf}
      # On a vector, Muon is AdamW.
      muon: {momentum: 0.95, tune: {betas: *betas}}
  - {name: logistic_regression, dataset: digits, steps: 300}
x-low: &low {log: [1e-3, 1], points: 7}
x-high: &high {log: [1e-2, 10], points: 7}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: *low, lr_preconditioner: [0.1, 0.3, 1]}}
  - {name: kron_newton, sweep: {dQ: all}, tune: {lr: *high, lr_preconditioner: [0.1, 0.3, 1]}}
  - {name: adamw, tune: {lr: *low, betas: *betas}}
  - {name: soap, precondition_1d: true, tune: {lr: *low, betas: *betas}}
  - {name: muon, tune: {lr: *low, momentum: [0.8, 0.9, 0.95]}}
  - {name: sgd, tune: {lr: *low, momentum: [0.8, 0.9, 0.98]}}
  - {name: apollo, tune: {lr: *high, beta: [0.5, 0.9, 0.98]}}
  - {name: accsgd, tune: {lr: *low, xi: [3, 10, 30]}}
tuning: {seeds: 4}
