# Question 5 of plan.md, on the problem of rivals_llama.yaml. Only the learning rate is tuned.
steps: 400
schedule: cosine
warmup: 5%
recipe: {clip: 1.0}
tuning: {budget: 6, repeats: 2}
seeds: 12
problems:
  - {name: llama, dataset: tiny_shakespeare, layers: 3, width: 48, head_size: 24, eval_windows: 256, eval_every: 400}
optimizers:
  - name: kron
    # These are its defaults. Naming them keeps them out of the search.
    momentum: 0.85
    lr_preconditioner: 0.7
    betaL: 0
    whiten_grad: false
    weight_decay: 0
    lr_scale@embedding: 1
    lr_scale@head: 1
    ablate:  # Each takes KronWhiten's choice in place of Kron's.
      whiten_grad: true
      nesterov: false
      preconditioner_max_skew: 1
      dQ: Q0.5EQ1.5
      slow fits: {lr_preconditioner: 0.1, betaL: 0.9}
      preconditioner_update_probability: 1
      clipped only: {normalize: false, grad_clip_max_amp: 2, grad_clip_max_element: 10}
      coast: false
      no embeddings: {parameter_roles: {}}
