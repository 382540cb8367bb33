# The gpt suite for a CPU: two layers of width 64 on Shakespeare (downloaded), with the default geometry alone.
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}  # two independent searches over each contestant's main settings
seeds: {min: 8, max: 24}
reference: adamw
speedup: [0.5, 1, 2, 4]
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, steps: 300}
optimizers:
  - adamw
  - muon
  # - soap  # These three need the baselines extra.
  # - normuon
  # - kl_soap
  - kron
  - {name: kron_newton, preconditioner_update_probability: 0.25}
