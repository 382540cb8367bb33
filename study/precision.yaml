# Fitting P against fitting Q, with the model and the preconditioner in bfloat16. networks.yaml has float32.
seeds: 6
steps: 500
schedule: cosine
warmup: 20
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 64, context: 64, batch_size: 16, dtype: bfloat16}
x-geometries: &geometries {dQ: [Q0.5EQ1.5, QUAD4P, PRO4P]}
optimizers:
  - {name: kron_whiten, sweep: *geometries, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: kron_newton, preconditioner_update_probability: 0.25, sweep: *geometries, tune: {lr: [1, 2, 4]}}
tuning: {seeds: 1}
