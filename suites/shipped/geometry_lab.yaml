# How close each geometry gets to the exact preconditioner: under 15 minutes on 2 cores, with no download.
# The parameters rest at the minimum (lr 0), so that only the preconditioner learns. Each problem changes one
# thing from the first. Whitening's error is ‖PCP − I‖ and Newton's ‖PH − I‖: compare within a criterion.
steps: 1500
seeds: 8
timed: false
x-base: &base {name: quadratic, score: precond_error, start: 0, noise: 1, condition: 1e2}
problems:
  - {<<: *base, label: base}
  - {<<: *base, label: condition 1e4, condition: 1e4}
  - {<<: *base, label: condition 1e8, condition: 1e8}
  - {<<: *base, label: noise 0.1, hessian_noise: 0.1}
  - {<<: *base, label: noise 0.5, hessian_noise: 0.5}
  - {<<: *base, label: drift 1e-4, drift: 1e-4}
  - {<<: *base, label: drift 1e-2, drift: 1e-2}
  - {<<: *base, label: float64, dtype: float64}
  - {<<: *base, label: float64 condition 1e8, dtype: float64, condition: 1e8}
  - {<<: *base, label: bfloat16, dtype: bfloat16}
  - {<<: *base, label: bfloat16 condition 1e4, dtype: bfloat16, condition: 1e4}
x-fit: &fit
  lr: 0
  momentum: 0
  preconditioner_init_scale: 1
  sweep: {dQ: all}
  tune: {lr_preconditioner: [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]}
optimizers:
  - {<<: *fit, name: kron_newton}
  - {<<: *fit, name: kron_whiten}
tuning: {seeds: 2}
