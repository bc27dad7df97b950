# pmoe data prepare cifar10 --out shards/cifar10
# pmoe train cifar10-vit-upcycled --ranks 8
# An ImageNet ViT-B/16 from the hub (350 MB), with every second MLP copied into 8 experts. For GPUs.
# Its gates sum to one and evaluation drops nothing, so it starts with the dense model's features.
data: {shards: shards/cifar10, resize: 224, crop: 16, flip: true}
model: {kind: vit, size: B, patch: 16, pool: token, norm_eps: 1.0e-12, drop_path: 0.1}
moe: {router: top_k, experts: 8, group: 8, capacity_factor: 2, priority: true, renormalise: true}
train: {init: "hf:google/vit-base-patch16-224", batch_size: 128, epochs: 5}
optim: {name: adamw, lr: 5.0e-5, weight_decay: 0.05, clip: 1, warmup_steps: 200, schedule: cosine}
