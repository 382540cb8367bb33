# The shakespeare suite again, at the momentum that the transformer suite chose for Kron whitening.
# The baselines tune their momentum too.
seeds: 8
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, steps: 500}
optimizers:
  - {name: kron_whiten, momentum: 0.5, sweep: {dQ: all}, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: adamw, tune: {lr: [0.004, 0.008, 0.016], betas: [[0.5, 0.99], [0.9, 0.99]]}}
  - {name: soap, tune: {lr: [0.008, 0.016, 0.032], betas: [[0.5, 0.95], [0.95, 0.95]]}}
  - {name: muon, tune: {lr: [0.008, 0.016, 0.032], momentum: [0.5, 0.95]}}
tuning: {seeds: 1}
