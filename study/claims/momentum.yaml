# How far the best lr falls when the momentum is whitened in place of the gradient. Six rates a decade.
seeds: 5
steps: 500
schedule: cosine
warmup: 20
timed: false
problems:
  - {name: logistic_regression, dataset: digits}
  - {name: gpt, dataset: tiny_shakespeare, layers: 1, width: 32, context: 32, batch_size: 8}
optimizers:
  - name: kron_whiten
    sweep: {momentum: [0.5, 0.9, 0.98], whiten_grad: [true, false]}
    tune: {lr: {log: [3e-4, 0.3], points: 19}}
