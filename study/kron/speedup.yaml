# How much longer Muon must train to match psgd.Kron, on the short language models of held_out.yaml.
steps: 300
seeds: 6
timed: false
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
reference: muon
tuning: {budget: 16}
speedup: [1, 1.5]
x-llama: &llama {name: models.py:Llama, text: ../tinyshakespeare.txt, batch_size: 16}
problems:
  - {<<: *llama, label: llama, layers: 2, width: 48, context: 32, eval_every: 300}
  - {<<: *llama, label: deeper llama, layers: 3, width: 40, context: 48, steps: 400, eval_every: 400}
  - {name: gpt, dataset: ../tinyshakespeare.txt, layers: 2, width: 64, context: 32, batch_size: 16, eval_windows: 256, eval_every: 300}
optimizers: [kron, muon]
