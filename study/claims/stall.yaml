# The lab's hardest float64 problem for eight times as long, to tell a stall from a slow start.
seeds: 8
steps: 12000
timed: false
problems:
  - {name: quadratic, score: precond_error, start: 0, noise: 1, condition: 1e8, dtype: float64}
optimizers:
  - name: kron_newton
    lr: 0
    momentum: 0
    preconditioner_init_scale: 1
    sweep: {dQ: all}
    tune: {lr_preconditioner: [0.01, 0.03, 0.1, 0.3, 1, 3]}
