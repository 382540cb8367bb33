# Run this with `psgd-bench run`. `psgd-bench list problems NAME` and `list optimizers NAME` show options.
problems:  # Paths are relative to this file.
  - {name: llama, dataset: python_docs, layers: 1, width: 32, context: 32}
  # - {name: llama, dataset: ./input.txt, layers: 2, width: 64}    # your text
  # - {name: cifar_resnet, dataset: ./images, depth: 8}            # your images
  # - ./mine.py:MyProblem                                          # your model

optimizers:
  - adamw
  - muon
  - kron
  # - soap                                                         # these three need the baselines extra
  # - normuon
  # - kl_soap
  # - ./mine.py:MyOptimizer                                        # your optimizer
  # - {name: adamw, label: no decay, weight_decay: 0}              # an option that you set is not tuned
  # - {name: kron, sweep: {dQ: [QEQ, EQ]}}                         # each value competes as an optimizer

reference: adamw           # The others are judged against this one.
steps: 200
schedule: cosine           # constant, cosine, linear or wsd
warmup: 5%
recipe: {clip: 1.0}        # what the training loop does around every optimizer
tuning: {budget: 16}       # Each optimizer gets this many trials to tune all its main settings.
seeds: {min: 5, max: 20}   # The best settings run on fresh seeds, and on more while a verdict is open.
# speedup: [0.5, 1, 2, 4]  # Also train the reference for these multiples of its length, to find speed-ups.
# wandb: {project: my-project}
