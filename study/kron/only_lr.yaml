# psgd.Kron with only lr tuned, on the problems and seeds of held_out.yaml.
steps: 300
seeds: 6
timed: false
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
reference: kron
tuning: {seeds: 1}
x-text: &text {name: gpt, dataset: ../tinyshakespeare.txt, context: 32, eval_windows: 256}
x-cifar: &cifar
  dataset: ../cifar10-subset.tar.xz
  note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
  eval_every: 300
problems:
  - {name: models.py:Llama, label: llama, text: ../tinyshakespeare.txt, layers: 2, width: 48, context: 32, batch_size: 16, eval_every: 300}
  - {name: models.py:Llama, label: deeper llama, text: ../tinyshakespeare.txt, layers: 3, width: 40, context: 48, batch_size: 16, steps: 400, eval_every: 400}
  - {<<: *text, label: gpt, layers: 2, width: 64, batch_size: 16, eval_every: 300}
  - {<<: *text, label: long gpt, layers: 1, width: 32, batch_size: 8, steps: 3000, eval_every: 3000}
  - {<<: *cifar, name: vit, layers: 2, width: 32, patch: 8, batch_size: 32}
  - {<<: *cifar, name: cifar_resnet, label: resnet, depth: 8, width: 4, batch_size: 32}
x-kron: &kron {name: kron, tune: {lr: [0.004, 0.008, 0.016]}}
optimizers:
  - *kron
  - {<<: *kron, label: given parameters, parameter_roles: {}}
  - {<<: *kron, label: every step fits, dQ: Q0.5EQ1.5, lr_preconditioner: 0.4, preconditioner_update_probability: 1}
