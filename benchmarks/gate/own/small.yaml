# The commonest kind of gate: the user's optimizer and one other.
steps: 100
seeds: 8
schedule: cosine
problems:
  - {name: "mine.py:Waves", label: waves}
  - {name: "mine.py:Rings", label: rings}
optimizers:
  - lra_whiten
  - {name: "mine.py:NoisySign", label: noisy_sign}
tuning: {seeds: 2}
