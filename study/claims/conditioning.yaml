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
  - {name: kron_newton, sweep: {dQ: [Q0.5EQ1.5, PRO4P]}}
