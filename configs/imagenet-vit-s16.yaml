# pmoe data prepare imagenet --source IMAGENET --out shards/imagenet
# pmoe train imagenet-vit-s16 --ranks 8
# big_vision's vit_s16_i1k (Beyer et al. 2022), which reached 76.5% on ImageNet's validation images, our test
# split, in 6 to 7 hours on a TPU v3-8. We have not run this recipe to its end.
data:
  shards: shards/imagenet
  validation: 12812 # The source trains on 99%.
  resize: 224
  crop_pct: 0.875
  mean: 0.5
  std: 0.5
  resized_crop: 0.05
  flip: true
  randaugment: 2
  magnitude: 30 # The source's 10 is on a scale that ends there, where torchvision's ends at 30.
  mixup: 0.2
model: {kind: vit, size: S, patch: 16, positions: sincos, pre_logits: true, init: xavier, activation: gelu_tanh}
moe: {experts: 0}
train: {batch_size: 1024, epochs: 90}
# The source's decay of 1e-4 is not multiplied by the peak learning rate, as torch's is.
optim: {name: adamw, lr: 1.0e-3, weight_decay: 0.1, clip: 1, warmup_steps: 10000, schedule: cosine}
