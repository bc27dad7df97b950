# pmoe data prepare mnist --out shards/mnist
# pmoe train collage-cnn
# The two-layer CNN of Chowdhury et al. 2023, on 4x4 grids of digits of which one is a 0 or a 1.
data: {shards: shards/mnist, task: collage, samples: 300, test_samples: 1000}
model: {kind: two_layer, patch: 28, neurons: 40, init_std: 0.1}
moe: {experts: 0}
train: {batch_size: 20, epochs: 150, precision: fp32, compile: false}
optim: {name: sgd, lr: 0.2}
log: {every: 100}
eval: {every: 0}
