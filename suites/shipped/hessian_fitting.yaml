# Fitting the inverse of a 50 × 50 Hessian to pairs (v, Hv), after Li (arXiv:2402.11858): PSGD against BFGS and
# the closed form. Nothing is tuned. Under 15 minutes on 2 cores, with no download.
seeds: 2
timed: false
problems:
  - {name: known_hessian, label: no noise, steps: 100_000}
  - {name: known_hessian, label: noise 0.01, noise: 0.01, steps: 80_000}
  - {name: known_hessian, label: growing, growing: true, steps: 5000, optimizers: {closed form: {window: 1000}}}
optimizers:
  - name: dense_newton
    label: PSGD
    lr: 0
    momentum: 0
    betaL: 0
    preconditioner_init_scale: 1
    sweep: {dQ: [EQ, Q0.5EQ1.5], lr_preconditioner: [1, 0.1]}
  - {name: "psgd_bench.runners.optimizers.fitters:BFGS", label: BFGS}
  - {name: "psgd_bench.runners.optimizers.fitters:ClosedForm", label: closed form}
