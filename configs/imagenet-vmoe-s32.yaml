# pmoe train imagenet-vmoe-s32 --ranks 8
# V-MoE's vmoe_s32_last2_ilsvrc2012_randaug_light1 (Riquelme et al. 2021), which reached 73.1% on ImageNet's
# validation images, our test split, in about 6 hours on a TPU v3-32. We have not run this recipe to its end.
base: imagenet-vit-s16
model: {depth: 8, dim: 512, heads: 8, patch: 32, pool: token, positions: learned, head_bias: -6.907755, expert_dropout: 0.2}
moe: {experts: 8, last: 2, router: top_k, k: 2, group: 8, capacity_factor: 1.05, eval_capacity_factor: 4}
train: {batch_size: 8192, epochs: 300, loss: sigmoid}
optim: {lr: 3.0e-3, schedule: linear, min_lr: 1.0e-5}
