# Question 1 of plan.md, on images. Its seconds count, so run it on an idle machine.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0, groups: [{params: [norm, bias], weight_decay: 0}]}
tuning: {budget: 24, repeats: 2}
seeds: {min: 8, max: 16}
reference: kron
speedup: [0.25, 0.5, 1, 2]
problems:
  - name: cifar_resnet
    dataset: cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    depth: 14
    width: 8
    batch_size: 32
    eval_every: 300  # Only finished runs are compared.
optimizers: [kron, adamw, muon, normuon, soap, kl_soap]
