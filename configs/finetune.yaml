# pmoe data prepare folder --source PHOTOS --size 224 --out shards/photos
# pmoe train finetune
# timm's ImageNet ViT-S/16 (88 MB from the hub), with the MLPs of blocks 9 and 11 copied into 4 experts.
data: {shards: shards/photos, resize: 224, resized_crop: 0.5, flip: true}
model: {kind: "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"}
moe: {experts: 4, last: 2}
train: {batch_size: 32, epochs: 5}
optim:
  {name: adamw, lr: 2.0e-4, layer_decay: 0.85, lr_scales: {head: 5}, weight_decay: 0.05, clip: 1, warmup_steps: 20, schedule: cosine}
