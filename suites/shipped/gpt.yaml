# An 11M-parameter GPT on Shakespeare (downloaded), the seven geometries against baselines: 640 tuning trials, for a GPU.
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 32, repeats: 2}  # two independent searches over each contestant's main settings
seeds: {min: 8, max: 24}
reference: adamw
speedup: [0.5, 1, 1.5, 2]
problems:
  # 8 passes over the text, and 16 for the reference's longest run. Much longer, and the final loss would rank
  # overfitting instead of optimization.
  - name: gpt
    dataset: tiny_shakespeare
    layers: 6
    width: 384
    heads: 6
    context: 256
    batch_size: 64
    dropout: 0.2
    eval_windows: 256
    steps: 500
optimizers:
  - adamw
  - muon
  # - soap  # These three need the baselines extra.
  # - normuon
  # - kl_soap
  - {name: kron, sweep: {dQ: all}}
  - {name: kron_newton, preconditioner_update_probability: 0.25}
