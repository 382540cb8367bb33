# Question 3 of README.md, on the ResNet.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}
seeds: {min: 8, max: 24}
timed: false
reference: kron[dQ=Q0.5EQ1.5]
problems:
  - name: cifar_resnet
    dataset: cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    depth: 8
    width: 8
    batch_size: 32
    augment: false
    eval_every: 300  # Only finished runs are compared.
optimizers:
  - {name: kron, sweep: {dQ: all}}
