# The seven geometries against six baselines on a GPT. Only lr is tuned, in factors of two
# around the best rate of a pilot run.
seeds: 8
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, steps: 500}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.008, 0.016, 0.032]}}
  # A Hessian-vector product costs about three gradients here, so it is taken on a quarter of the steps.
  - {name: kron_newton, preconditioner_update_probability: 0.25, sweep: {dQ: all}, tune: {lr: [1, 2, 4]}}
  - {name: adamw, tune: {lr: [0.004, 0.008, 0.016]}}
  - {name: soap, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: muon, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: sgd, tune: {lr: [0.125, 0.25, 0.5]}}
  - {name: apollo, tune: {lr: [2, 4, 8]}}
  - {name: accsgd, tune: {lr: [0.25, 0.5, 1]}}
tuning: {seeds: 1}
