# `cifar_cpu` as the first release had it, tuning only lr. Baselines of that release are checked against it.
seeds: 5
schedule: cosine
warmup: 20
problems:
  - {name: cifar_resnet, dataset: cifar10, depth: 8, width: 8, batch_size: 64, augment: false, steps: 300}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.016, 0.032, 0.064]}}
  - {name: kron_newton, preconditioner_update_probability: 0.25, tune: {lr: [1, 2, 4]}}
  - {name: adamw, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: muon, tune: {lr: [0.032, 0.064, 0.128]}}
  - {name: sgd, tune: {lr: [0.0625, 0.125, 0.25]}}
  - {name: apollo, tune: {lr: [1, 2, 4]}}
  - {name: accsgd, tune: {lr: [0.5, 1, 2]}}
  # With the baselines extra:
  # - {name: soap, tune: {lr: [0.008, 0.016, 0.032]}}
tuning: {seeds: 1}
