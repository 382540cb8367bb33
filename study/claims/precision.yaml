# Fitting P against fitting Q, with the model and the preconditioner in float32 and in bfloat16.
seeds: 8
steps: 500
schedule: cosine
warmup: 20
timed: false
problems:
  - {name: gpt, dataset: tiny_shakespeare, layers: 2, width: 32, context: 32, batch_size: 8, sweep: {dtype: [float32, bfloat16]}}
x-geometries: &geometries {dQ: [Q0.5EQ1.5, QUAD4P, PRO4P]}
optimizers:
  - {name: kron_whiten, sweep: *geometries, tune: {lr: [0.008, 0.016, 0.032]}}
  - {name: kron_newton, preconditioner_update_probability: 0.25, sweep: *geometries, tune: {lr: [0.5, 1, 2]}}
tuning: {seeds: 1}
