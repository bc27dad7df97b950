# pmoe sweep vehicles --out runs/vehicles
# As the study cifar10, on 2x2 tilings of three animals and the one vehicle to be named (Karp et al. 2021).
base: cifar10-wrn-pmoe
data: {task: vehicles, crop: 0, flip: false}
model: {init: xavier}
train: {epochs: 50}
optim: {momentum: 0, weight_decay: 0, warmup_steps: 0, schedule: constant}
study:
  models:
    wrn: {moe.experts: 0}
    wrn-pmoe: {}
    all-patches: {moe.capacity: 64}
    no-routing: {moe: {capacity: 64, gate: one}}
    random-router: {train.freeze: ['*.router']}
  samples: [4000, 8000, 12000, 16000, 20000]
  seeds: 5
