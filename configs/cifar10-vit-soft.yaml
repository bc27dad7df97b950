# pmoe train cifar10-vit-soft --ranks 2
# Soft MoE: each of the 8 experts has 8 slots, and each slot blends an image's 64 patches.
base: cifar10-vit-moe
moe: {router: soft}
