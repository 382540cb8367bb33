# All seven geometries, whitening and Newton, against baselines: under 15 minutes on 2 cores, with no download.
steps: 300
seeds: 5
schedule: cosine
warmup: 10
problems:
  - name: rosenbrock
    dim: 4
    steps: 500
    # By default Kron is diagonal on a vector, where most geometries coincide.
    optimizers: {kron_whiten: {preconditioner_max_skew: inf}, kron_newton: {preconditioner_max_skew: inf}}
  - logistic_regression
  - tensor_decomposition
  - {name: delayed_xor, length: 8, steps: 400}
  - {name: gpt, dataset: python_docs, layers: 1, width: 32, context: 32, batch_size: 8, steps: 150, eval_windows: 64}
optimizers:
  - {name: kron_whiten, sweep: {dQ: all}}
  - {name: kron_newton, sweep: {dQ: all}}
  - lra_whiten
  - lra_newton
  - adamw
  - sgd
  - muon
  - apollo
  - accsgd
tuning: {budget: 16}
