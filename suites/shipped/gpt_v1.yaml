# `gpt` as the first release had it, tuning only lr. Baselines of that release are checked against it.
seeds: 5
schedule: cosine
warmup: 100
problems:
  # 16 passes over the text. Much longer, and the final loss would rank overfitting instead of optimization.
  - name: gpt
    dataset: tiny_shakespeare
    layers: 6
    width: 384
    heads: 6
    context: 256
    batch_size: 64
    dropout: 0.2
    eval_windows: 256
    steps: 1000
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}, tune: {lr: [0.001, 0.002, 0.004, 0.008]}}
  - {name: kron_newton, preconditioner_update_probability: 0.25, tune: {lr: [0.25, 0.5, 1, 2]}}
  - {name: adamw, tune: {lr: [0.0005, 0.001, 0.002, 0.004]}}
  - {name: muon, tune: {lr: [0.001, 0.002, 0.004, 0.008]}}
  - {name: sgd, tune: {lr: [0.05, 0.1, 0.2, 0.4]}}
  - {name: apollo, tune: {lr: [0.25, 0.5, 1, 2]}}
  - {name: accsgd, tune: {lr: [0.05, 0.1, 0.2, 0.4]}}
  # With the baselines extra:
  # - {name: soap, tune: {lr: [0.0005, 0.001, 0.002, 0.004]}}
tuning: {seeds: 1}
