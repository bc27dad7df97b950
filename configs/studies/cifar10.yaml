# pmoe data prepare cifar10 --out shards/cifar10
# pmoe sweep cifar10 --out runs/cifar10
# Chowdhury et al. 2023: WRN-10-10 against WRN-pMoE, by plain SGD with no augmentation.
# `all-patches` is WRN-pMoE with l = n, which tells routing apart from the block's other changes.
base: cifar10-wrn-pmoe
data: {crop: 0, flip: false}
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
  samples: [10000, 20000, 30000, 40000, 50000]
  seeds: 5
