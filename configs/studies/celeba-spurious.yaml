# pmoe data prepare celeba --source CELEBA --out shards/celeba
# pmoe sweep celeba-spurious --out runs/celeba-spurious
# As the study cifar10. Smiling, where hair colour gives away 95% of the training labels. See worst_group.
base: celeba-spurious-wrn-pmoe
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
  samples: [5000, 10000, 15000, 20000, 25000]
  seeds: 5
