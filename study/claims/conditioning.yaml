# Does a geometry that fits an ill-conditioned Hessian more closely also train better on it?
steps: 1000
schedule: cosine
warmup: 5%
tuning: {budget: 32, repeats: 2}
seeds: {min: 8, max: 24}
timed: false
reference: kron_newton[dQ=Q0.5EQ1.5]
problems:
  - {name: quadratic, condition: 1e8, sweep: {dtype: [float32, float64]}}
optimizers:
  - name: kron_newton
    sweep: {dQ: [Q0.5EQ1.5, PRO4P]}
    weight_decay: 0  # The minimum is at the origin, so decay would find it with no help from the preconditioner.
    # Wider than the usual ranges, on whose edges the winners lie.
    tune: {lr: {log: [0.001, 3]}, lr_preconditioner: {log: [0.003, 1]}, grad_clip_max_norm: {log: [0.001, 100]}}
