# pmoe data prepare celeba --source CELEBA --out shards/celeba
# pmoe train celeba-smiling-wrn-pmoe --ranks 2
# Smiling or not.
# WRN-10-10 whose last conv is 8 experts, each taking 2 of the 16 patches of the last map.
data: {shards: shards/celeba, task: Smiling, flip: true}
model: {kind: wrn, width: 10}
moe: {experts: 8, patch: 4, kernel: 3, capacity: 2}
train: {batch_size: 128, epochs: 20}
optim: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4, warmup_steps: 100, schedule: cosine}
