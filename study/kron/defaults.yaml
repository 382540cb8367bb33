# One change at a time from psgd.Kron at momentum 0.9, each with its own learning rate. Its defaults were chosen on these.
seeds: 4
timed: false
schedule: cosine
warmup: 5%
reference: kron
tuning: {seeds: 1}
problems:
  - {name: gpt, label: small_gpt, dataset: python_docs, layers: 1, width: 32, context: 32, steps: 200}
  - {name: gpt, label: larger_gpt, dataset: python_docs, layers: 2, width: 48, context: 32, batch_size: 32, steps: 300}
  - {name: vit, dataset: digits, layers: 2, width: 16, batch_size: 32, steps: 100}
  - {name: cifar_resnet, label: resnet, dataset: digits, depth: 8, width: 4, batch_size: 32, steps: 100}
x-kron: &kron {name: kron, momentum: 0.9, tune: {lr: [0.005, 0.01, 0.02]}}
optimizers:
  - *kron
  - {<<: *kron, label: whiten_grad, whiten_grad: true, tune: {lr: [0.015, 0.03, 0.06]}}
  - {name: kron, sweep: {momentum: [0.7, 0.8]}, tune: {lr: [0.005, 0.01, 0.02]}}
  - {<<: *kron, sweep: {lr_preconditioner: [0.2, 1]}}
  - {<<: *kron, sweep: {preconditioner_update_probability: [0.2]}}
  - {<<: *kron, sweep: {grad_clip_max_amp: [2]}}
  - {<<: *kron, sweep: {preconditioner_init_scale: [1]}}
