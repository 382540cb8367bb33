# A suite as a user would write it: their problems and optimizer, few seeds, and the default tolerances.
name: own
steps: 100
seeds: 8
schedule: cosine
problems:
  - {name: "mine.py:Waves", label: waves}
  - {name: "mine.py:Rings", label: rings}
optimizers:
  - kron
  - kron_newton
  - dense_newton
  - lra_whiten
  - apollo
  - accsgd
  - {name: "mine.py:NoisySign", label: noisy_sign}
tuning: {seeds: 2}
