# Question 3 of plan.md, on the problem of rivals_llama.yaml. Its seconds count, so run it on an idle machine.
steps: 400
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm], weight_decay: 0}]}
tuning: {budget: 24, repeats: 2}
seeds: {min: 8, max: 16}
reference: kron[dQ=QUAD]
diagnostics: true
problems:
  - {name: llama, dataset: tiny_shakespeare, layers: 3, width: 48, head_size: 24, eval_windows: 256, eval_every: 100}
optimizers:
  - {name: kron, sweep: {dQ: all}}
