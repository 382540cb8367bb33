# `quickstart` as the first release had it, tuning only lr. Baselines of that release are checked against it.
steps: 200
seeds: 5
schedule: cosine
warmup: 10
problems:
  - name: rosenbrock
    steps: 300
    # By default Kron is diagonal on a vector, where the geometries coincide.
    optimizers: {kron_whiten: {preconditioner_max_skew: inf}, kron_newton: {preconditioner_max_skew: inf}}
  - logistic_regression
  - {name: cifar_resnet, label: resnet, dataset: digits, depth: 8, width: 8, batch_size: 32, steps: 60, eval_every: 6}
  - {name: gpt, dataset: python_docs, layers: 1, width: 32, context: 32, batch_size: 8, steps: 120, eval_windows: 64}
optimizers:
  - {name: kron_whiten, sweep: {dQ: [Q0.5EQ1.5, QEQ, QUAD]}}
  - kron_newton
  - adamw
  - sgd
  - apollo
  - accsgd
tuning: {seeds: 2}
wandb: {project: psgd-bench, mode: offline}
