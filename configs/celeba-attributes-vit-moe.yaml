# pmoe data prepare celeba --source CELEBA --size 128 --out shards/celeba128
# pmoe train celeba-attributes-vit-moe --ranks 2
# All 40 attributes. timm's ImageNet ViT-Ti/16, with every second MLP copied into 4 experts.
data: {shards: shards/celeba128, task: attributes, crop_pct: 1, flip: true}
model: {kind: "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
moe: {experts: 4}
train: {batch_size: 64, epochs: 2}
optim:
  {name: adamw, lr: 4.0e-4, layer_decay: 0.9, lr_scales: {head: 5}, weight_decay: 0.05, clip: 1, warmup_steps: 30, schedule: cosine}
