# Question 2 of plan.md, for a longer run: 2,000 steps are about 19 tokens for each parameter.
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm], weight_decay: 0}]}
tuning: {budget: 24, repeats: 2}
seeds: 8
reference: kron
diagnostics: true
problems:
  - name: llama
    dataset: tiny_shakespeare
    layers: 3
    width: 48
    head_size: 24
    eval_windows: 256
    eval_every: 100
    sweep: {steps: [400, 2000]}
    transfer: {steps: 400}
optimizers: [kron, normuon]
