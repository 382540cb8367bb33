# `gpt_cpu` as the first release had it, tuning only lr. Baselines of that release are checked against it.
seeds: 5
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, steps: 500}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: kron_newton, preconditioner_update_probability: 0.25, tune: {lr: [1, 2, 4]}}
  - {name: adamw, tune: {lr: [0.004, 0.008, 0.016]}}
  - {name: muon, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: sgd, tune: {lr: [0.125, 0.25, 0.5]}}
  - {name: apollo, tune: {lr: [2, 4, 8]}}
  - {name: accsgd, tune: {lr: [0.25, 0.5, 1]}}
  # With the baselines extra:
  # - {name: soap, tune: {lr: [0.008, 0.016, 0.032]}}
tuning: {seeds: 1}
