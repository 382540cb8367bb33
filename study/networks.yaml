# The seven geometries against six baselines on a ResNet and a GPT. Only lr is tuned, in factors of two.
seeds: 8
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, steps: 500}
  - name: cifar_resnet
    dataset: cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    depth: 8
    width: 8
    batch_size: 64
    augment: false
    steps: 400
    optimizers:
      kron_whiten: {tune: {lr: [0.004, 0.008, 0.016, 0.032]}}
      muon: {tune: {lr: [0.008, 0.016, 0.032, 0.064]}}
      adamw: {tune: {lr: [0.008, 0.016, 0.032, 0.064]}}
      soap: {tune: {lr: [0.008, 0.016, 0.032, 0.064]}}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.001, 0.002, 0.004, 0.008]}}
  # A Hessian-vector product costs about three gradients here, so it is taken on a quarter of the steps.
  - {name: kron_newton, preconditioner_update_probability: 0.25, sweep: {dQ: all}, tune: {lr: [0.25, 0.5, 1, 2]}}
  - {name: adamw, tune: {lr: [0.002, 0.004, 0.008, 0.016]}}
  - {name: soap, tune: {lr: [0.002, 0.004, 0.008, 0.016]}}
  - {name: muon, tune: {lr: [0.004, 0.008, 0.016, 0.032]}}
  - {name: sgd, tune: {lr: [0.125, 0.25, 0.5, 1]}}
  - {name: apollo, tune: {lr: [0.5, 1, 2, 4]}}
  - {name: accsgd, tune: {lr: [0.125, 0.25, 0.5, 1]}}
tuning: {seeds: 1}
