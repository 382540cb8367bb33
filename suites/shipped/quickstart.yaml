# Is Kron worth it against AdamW and Muon on a tiny GPT? Under 2 minutes on 2 cores, with no download.
problems:
  - {name: gpt, dataset: python_docs, layers: 1, width: 32, context: 32, batch_size: 16, eval_windows: 64}
optimizers: [adamw, muon, kron]
steps: 100
schedule: cosine
warmup: 5%
tuning: {budget: 32}       # each optimizer gets 32 trials to tune all its main settings
seeds: {min: 6, max: 20}   # the best settings run on fresh seeds, and on more while a verdict is open
reference: adamw           # the others are judged against this one
speedup: [0.5, 1, 2]       # it also trains for these multiples of the steps, to see how long it needs to catch up
wandb: {project: psgd-bench, mode: offline}
