# Question 4 of plan.md. Its lengths are set in seconds, so run it on an idle machine.
train_for: {seconds: 8}
schedule: cosine
warmup: 2%
tuning: {budget: 16, repeats: 2}
seeds: 12
x-network: &network {name: pinn, width: 20, points: 1000}
problems:
  - {<<: *network, label: convection, equation: convection, coefficient: 10}
  - {<<: *network, label: reaction, equation: reaction, coefficient: 5}
optimizers:
  - {name: kron_newton, weight_decay: 0}
  - {name: lra_newton, weight_decay: 0}
  - {name: dense_newton, weight_decay: 0, dQ: QEQ}  # A fit costs O(n²) in this geometry, and O(n³) in the default.
  - {name: adamw, weight_decay: 0}
  - {name: soap, weight_decay: 0}
  - {name: lbfgs, schedule: constant, warmup: 0}  # Its line search sets the step.
  - {name: kron, weight_decay: 0}
