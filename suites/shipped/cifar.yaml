# ResNet-20 on CIFAR-10 (downloaded), the seven geometries against baselines: 704 tuning trials, for a GPU.
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}  # two independent searches over each contestant's main settings
seeds: {min: 8, max: 24}
reference: adamw
speedup: [0.5, 1, 2, 4]
problems:
  # 20 epochs of the 45,000 images that are left beside the validation set.
  - {name: cifar_resnet, dataset: cifar10, depth: 20, batch_size: 128, augment: true, steps: 7020}
optimizers:
  - adamw
  - sgd
  - muon
  # - soap  # These three need the baselines extra.
  # - normuon
  # - kl_soap
  - {name: kron, sweep: {dQ: all}}
  - {name: kron_newton, preconditioner_update_probability: 0.1}
