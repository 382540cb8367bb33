# Questions 1 and 2 of README.md, on the ResNet. Its seconds count, so run it on an idle machine.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}
seeds: {min: 8, max: 24}
x-problem: &problem
  name: cifar_resnet
  dataset: cifar10-subset.tar.xz
  note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
  depth: 8
  width: 8
  batch_size: 32
  augment: false
  eval_every: 300  # Only finished runs are compared.
problems:  # One problem, whose trials both families of verdicts share.
  - {<<: *problem, label: against adamw, reference: adamw, speedup: [0.5, 1, 2, 4]}
  - {<<: *problem, label: against kron, reference: kron}
optimizers:
  - adamw
  - muon
  - soap
  - kron
  # A Hessian-vector product costs about three gradients, so it is taken on a quarter of the steps.
  - {name: kron_newton, preconditioner_update_probability: 0.25}
