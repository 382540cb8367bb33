# Kron whitening against AdamW on a short and a longer run. Each tunes lr and its momentum.
seeds: 6
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, sweep: {steps: [500, 1500]}}
optimizers:
  - {name: kron_whiten, sweep: {dQ: [Q0.5EQ1.5, EQ]}, tune: {lr: [0.004, 0.008, 0.016], momentum: [0.5, 0.9]}}
  - {name: adamw, tune: {lr: [0.004, 0.008, 0.016], betas: [[0.5, 0.99], [0.9, 0.99]]}}
tuning: {seeds: 1}
