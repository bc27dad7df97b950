# pmoe data prepare cifar10 --out shards/cifar10
# pmoe train cifar10-resnet18-dense --ranks 2
# ResNet-18 with a 512-512-10 head (Rokah et al. 2026). Test with `pmoe eval RUN --best`.
# The paper's table was made without augmentation: add data.crop=0 data.flip=false to compare.
data: {shards: shards/cifar10, validation: 5000, crop: 4, flip: true}
model: {kind: resnet18}
moe: {experts: 0}
train: {batch_size: 128, epochs: 50}
optim: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4, schedule: cosine}
