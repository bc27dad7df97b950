# pmoe data prepare cifar10 --out shards/cifar10
# pmoe train cifar10-finetune --ranks 2
# `finetune` on CIFAR-10, at a size and length that suit 2 CPU cores.
base: finetune
data: {shards: shards/cifar10, resize: 128, crop_pct: 1, resized_crop: null}
train: {steps: 600}
eval: {every: 0}
