# Table 1 of Kidambi, Netrapalli, Jain and Kakade (arXiv:1803.05591), for Gaussian inputs: with one sample a step,
# momentum is no faster than SGD, and AccSGD is. Under 15 minutes on 2 cores, with no download.
seeds: 100
timed: false
x-base: &base {name: streaming_regression, dtype: float64}
problems:  # 5κ steps. AccSGD has kappa 3κ and xi √(3κ/4).
  - {<<: *base, label: κ 16, condition: 16, steps: 80, optimizers: {AccSGD: {kappa: 48, xi: 3.464}}}
  - {<<: *base, label: κ 32, condition: 32, steps: 160, optimizers: {AccSGD: {kappa: 96, xi: 4.899}}}
  - {<<: *base, label: κ 64, condition: 64, steps: 320, optimizers: {AccSGD: {kappa: 192, xi: 6.928}}}
  - {<<: *base, label: κ 128, condition: 128, steps: 640, optimizers: {AccSGD: {kappa: 384, xi: 9.798}}}
  - {<<: *base, label: κ 256, condition: 256, steps: 1280, optimizers: {AccSGD: {kappa: 768, xi: 13.86}}}
  - {<<: *base, label: κ 512, condition: 512, steps: 2560, optimizers: {AccSGD: {kappa: 1536, xi: 19.6}}}
  - {<<: *base, label: κ 1024, condition: 1024, steps: 5120, optimizers: {AccSGD: {kappa: 3072, xi: 27.71}}}
  - {<<: *base, label: κ 2048, condition: 2048, steps: 10240, optimizers: {AccSGD: {kappa: 6144, xi: 39.19}}}
  - {<<: *base, label: κ 4096, condition: 4096, steps: 20480, optimizers: {AccSGD: {kappa: 12288, xi: 55.43}}}
x-grid: &grid {lr: {linear: [0.05, 0.95], points: 10}, momentum: {linear: [0.05, 0.95], points: 10}}
optimizers:
  - {name: sgd, label: SGD, lr: 0.333333, momentum: 0}
  - {name: sgd, label: heavy ball, tune: *grid}
  - {name: sgd, label: Nesterov, nesterov: true, tune: *grid}
  - {name: accsgd, label: AccSGD, lr: 0.333333}
tuning: {seeds: 5, extend: false}
power_law:
  option: condition
  published: {SGD: 0.8745, heavy ball: 0.8769, Nesterov: 0.9494, AccSGD: 0.5127}
