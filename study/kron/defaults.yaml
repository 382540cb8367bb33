# One change at a time to a psgd.Kron that fits on every step, each with its own learning rate.
steps: 200
seeds: 6
timed: false
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
reference: kron
tuning: {seeds: 2}
x-text: &text {context: 16, batch_size: 16, eval_every: 200}
x-cifar: &cifar
  dataset: ../cifar10-subset.tar.xz
  note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
  batch_size: 24
  eval_every: 200
problems:
  - {<<: *text, name: gpt, dataset: python_docs, layers: 3, width: 40}
  - {<<: *text, name: models.py:Language, label: gated, kind: gated, layers: 2, width: 32}
  - {<<: *text, name: models.py:Language, label: lstm, kind: lstm, layers: 1, width: 32}
  - {<<: *cifar, name: vit, layers: 1, width: 24, patch: 8}
  - {<<: *cifar, name: models.py:Images, label: convnet, kind: convnet, width: 8}
  - {<<: *cifar, name: models.py:Images, label: mlp, kind: mlp, width: 48}
x-kron: &kron
  name: kron
  dQ: Q0.5EQ1.5
  lr_preconditioner: 0.4
  preconditioner_update_probability: 1.0
  weight_decay: 0.05
  tune: {lr: [0.004, 0.007, 0.012]}
optimizers:
  - *kron
  - {<<: *kron, sweep: {nesterov: [false]}}
  - {<<: *kron, sweep: {preconditioner_max_skew: [1]}}
  - {<<: *kron, sweep: {normalize: [false]}}
  - {<<: *kron, label: given parameters, parameter_roles: {}}
  - {<<: *kron, sweep: {merge_dims: [false]}}
  - {<<: *kron, sweep: {coast: [false]}}
  - {<<: *kron, label: earlier fits, betaL: 0.9, lr_preconditioner: 0.5}
