# Question 5 of plan.md, for the change that only convolutions feel. Only the learning rate is tuned.
steps: 300
schedule: cosine
warmup: 5%
recipe: {clip: 1.0}
tuning: {budget: 6, repeats: 2}
seeds: 12
problems:
  - name: cifar_resnet
    dataset: cifar10-subset.tar.xz
    note: A subset of CIFAR-10 in JPEG copies; not comparable with published CIFAR-10 figures.
    depth: 14
    width: 8
    batch_size: 32
    eval_every: 300
optimizers:
  - name: kron
    # These are its defaults. Naming them keeps them out of the search.
    momentum: 0.85
    lr_preconditioner: 0.7
    betaL: 0
    whiten_grad: false
    weight_decay: 0
    lr_scale@head: 1
    ablate: {merge_dims: false}
