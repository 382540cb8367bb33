# Run this with `psgd-bench run`. `psgd-bench list problems NAME` and `list optimizers NAME` show options.
steps: 100        # for each trial; a problem may set its own
schedule: cosine  # constant, cosine, linear or wsd
warmup: 5%
# recipe: {clip: 1.0, groups: [{params: [bias], weight_decay: 0}]}

problems:
  - tensor_decomposition
  - {name: delayed_xor, length: 4, hidden: 16, target: 0.1}
  # Paths are relative to this file.
  # - {name: cifar_resnet, dataset: ./images, depth: 8, steps: 400}
  # - {name: gpt, dataset: ./input.txt, layers: 2, width: 64}
  # - {name: ./mine.py:MyProblem, score: val_hits, maximize: true}

optimizers:
  - name: kron                       # the PSGD optimizer to start with
    momentum: 0.9                    # a plain option is passed as it is
    sweep: {dQ: [QUAD, QEQ]}         # each value is a contestant; `all` gives the seven geometries
  - muon
  - name: adamw
    label: AdamW
    tune: {lr: {log: [1e-3, 1]}}     # a range of your own for this setting
  # - ./mine.py:MyOptimizer

tuning: {budget: 16}                 # trials for each contestant on each problem, over all its main settings
seeds: {min: 5, max: 20}             # the winners run on fresh seeds, and on more while a verdict is open
# reference: AdamW                   # verdicts are against this label, and not between all pairs
# speedup: [0.5, 1, 2, 4]            # also train the reference for these multiples of its length
# wandb: {project: my-project}       # online if a key is configured, else offline
