# psgd.Kron with only lr tuned, on problems that its defaults were not chosen on.
seeds: 6
timed: false
schedule: cosine
warmup: 5%
reference: kron
tuning: {seeds: 1}
x-cifar: &cifar
  dataset: ../cifar10-subset.tar.xz
  note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
  batch_size: 32
  steps: 300
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 32, steps: 300}
  - {<<: *cifar, name: vit, layers: 2, width: 32, patch: 8}
  - {<<: *cifar, name: cifar_resnet, depth: 8, width: 4}
optimizers:
  - {name: kron, tune: {lr: [0.004, 0.008, 0.016]}}
  - {name: kron_whiten, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: adamw, tune: {lr: [0.003, 0.006, 0.012]}}
