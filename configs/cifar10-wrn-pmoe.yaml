# pmoe data prepare cifar10 --out shards/cifar10
# pmoe train cifar10-wrn-pmoe --ranks 2
# WRN-10-10 whose last conv is 4 experts, each taking 16 of the 64 pixels of the last map.
data: {shards: shards/cifar10, crop: 4, flip: true}
model: {kind: wrn, width: 10}
moe: {experts: 4, patch: 1, kernel: 1}
train: {batch_size: 128, epochs: 50}
optim: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4, warmup_steps: 100, schedule: cosine}
