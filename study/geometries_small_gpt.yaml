# Question 3 of README.md, on the small GPT.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}
seeds: {min: 8, max: 24}
timed: false
reference: kron[dQ=Q0.5EQ1.5]
problems:
  - name: gpt
    dataset: tiny_shakespeare
    layers: 1
    width: 32
    context: 64
    batch_size: 16
    eval_windows: 256
    eval_every: 300  # Only finished runs are compared.
optimizers:
  - {name: kron, sweep: {dQ: all}}
