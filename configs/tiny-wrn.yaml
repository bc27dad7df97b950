# pmoe train tiny-wrn
# A few seconds on any CPU: for trying a launcher, a layout or a change.
data: {shards: digits, pad_to: 32, crop: 2}
model: {kind: wrn, width: 1}
moe: {experts: 4}
train: {batch_size: 32, steps: 20, precision: fp32, compile: false}
optim: {name: sgd, lr: 0.05, momentum: 0.9}
log: {every: 1}
