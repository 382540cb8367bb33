# Not in the plan: does Muon trail `kron` on the ResNet only because its two parts share one learning rate?
# All start from the first search's winners in rivals_resnet.yaml, and only Muon is tuned further.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {seeds: 2}
seeds: 8
timed: false
reference: kron
problems:
  - name: cifar_resnet
    dataset: cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    depth: 8
    width: 8
    batch_size: 32
    augment: false
    eval_every: 300  # Only finished runs are compared.
x-muon: &muon {name: muon, momentum: 0.889, betas: [0.23, 0.5], weight_decay: 0, tune: {lr: [0.014, 0.028, 0.056]}}
x-rest: &rest [head, norm, bias, 0.0.weight]  # What Muon leaves to AdamW; the last is the first convolution.
optimizers:
  - {name: kron, lr: 0.0113, momentum: 0.695, lr_preconditioner: 0.38, weight_decay: 0.057, whiten_grad: false}
  - {<<: *muon, label: muon 0.1, recipe: {groups: [{params: *rest, lr_scale: 0.1}]}}
  - {<<: *muon, label: muon 0.3, recipe: {groups: [{params: *rest, lr_scale: 0.3}]}}
  - {<<: *muon, label: muon 1}
  - {<<: *muon, label: muon 3, recipe: {groups: [{params: *rest, lr_scale: 3}]}}
