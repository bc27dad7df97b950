# pmoe data prepare cifar10 --out shards/cifar10
# pmoe train cifar10-vit-moe --ranks 2
# ViT-Ti with 8 experts in every second block, routed by expert choice.
data: {shards: shards/cifar10, crop: 4, flip: true}
model: {kind: vit, size: Ti, patch: 4}
moe: {experts: 8}
train: {batch_size: 128, epochs: 100, label_smoothing: 0.1}
optim: {name: adamw, lr: 1.0e-3, weight_decay: 0.05, clip: 1, warmup_steps: 200, schedule: cosine}
