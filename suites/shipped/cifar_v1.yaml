# `cifar` as the first release had it, tuning only lr. Baselines of that release are checked against it.
seeds: 5
schedule: cosine
warmup: 200
problems:
  # 20 epochs of the 45,000 images that are left beside the validation set.
  - {name: cifar_resnet, dataset: cifar10, depth: 20, batch_size: 128, augment: true, steps: 7020}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.002, 0.004, 0.008, 0.016]}}
  - {name: kron_newton, preconditioner_update_probability: 0.1, tune: {lr: [0.25, 0.5, 1, 2]}}
  - {name: adamw, tune: {lr: [0.002, 0.004, 0.008, 0.016]}}
  - {name: muon, tune: {lr: [0.004, 0.008, 0.016, 0.032]}}
  - {name: sgd, tune: {lr: [0.05, 0.1, 0.2, 0.4]}}
  - {name: apollo, tune: {lr: [0.5, 1, 2, 4]}}
  - {name: accsgd, tune: {lr: [0.05, 0.1, 0.2, 0.4]}}
  # With the baselines extra:
  # - {name: soap, tune: {lr: [0.002, 0.004, 0.008, 0.016]}}
tuning: {seeds: 1}
