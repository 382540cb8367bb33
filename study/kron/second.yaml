# As confirm.yaml, on other sizes and in bfloat16.
seeds: 6
timed: false
schedule: cosine
warmup: 5%
reference: kron
tuning: {seeds: 1}
x-text: &text {name: gpt, dataset: tiny_shakespeare}
problems:
  - {<<: *text, label: deep_gpt, layers: 4, width: 48, context: 48, batch_size: 8, steps: 400}
  - {<<: *text, label: bfloat16_gpt, layers: 2, width: 32, context: 32, steps: 300, dtype: bfloat16}
  - name: vit
    dataset: ../cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    layers: 3
    width: 48
    patch: 8
    batch_size: 32
    steps: 400
optimizers:
  - {name: kron, tune: {lr: [0.002, 0.004, 0.008]}}
  - {name: kron_whiten, tune: {lr: [0.004, 0.008, 0.016]}}
  - {name: adamw, tune: {lr: [0.003, 0.006, 0.012]}}
