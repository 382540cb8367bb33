# psgd.Kron's momentum and its schedule of fits, in a run that is long enough for the fits to thin out.
seeds: 4
timed: false
schedule: cosine
warmup: 2%
reference: kron
tuning: {seeds: 1}
problems:
  - {name: gpt, dataset: python_docs, layers: 1, width: 32, context: 32, steps: 3000}
x-kron: &kron {name: kron, tune: {lr: [0.002, 0.004, 0.008]}}
optimizers:
  - *kron
  - {<<: *kron, sweep: {momentum: [0.9]}}
  - {<<: *kron, sweep: {preconditioner_update_probability: [1, 0.1]}}
