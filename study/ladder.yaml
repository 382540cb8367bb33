# Question 2 of plan.md. Its first size is the problem of rivals_llama.yaml. Run it on an idle machine.
steps: 400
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
    head_size: 24
    eval_windows: 256
    eval_every: 100
    sweep: {width: [48, 96, 168]}
    transfer: {width: 48}
optimizers: [kron, adamw, normuon, soap]
