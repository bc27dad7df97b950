# pmoe data prepare celeba --source CELEBA --out shards/celeba
# pmoe sweep celeba-smiling --out runs/celeba-smiling
# As the study cifar10. Smiling or not.
base: celeba-smiling-wrn-pmoe
data: {flip: false}
model: {init: xavier}
train: {epochs: 50}
optim: {momentum: 0, weight_decay: 0, warmup_steps: 0, schedule: constant}
study:
  models:
    wrn: {moe.experts: 0}
    wrn-pmoe: {}
    all-patches: {moe.capacity: 16}
    no-routing: {moe: {capacity: 16, gate: one}}
    random-router: {train.freeze: ['*.router']}
  samples: [2000, 4000, 6000, 8000, 10000]
  seeds: 5
  target: 0.86
