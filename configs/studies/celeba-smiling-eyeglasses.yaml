# pmoe data prepare celeba --source CELEBA --out shards/celeba
# pmoe sweep celeba-smiling-eyeglasses --out runs/celeba-smiling-eyeglasses
# As the study cifar10. Smiling x Eyeglasses, 4 classes. reached_seconds is the time to converge.
base: celeba-smiling-eyeglasses-wrn-pmoe
data: {flip: false, test_samples: 2000}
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
  samples: [4000, 8000, 12000, 16000]
  seeds: 5
