# pmoe train cifar10-vit-top-k --ranks 2
# V-MoE: noisy top-2 in groups of 8 images, served by priority, with importance and load losses.
base: cifar10-vit-moe
moe: {router: top_k, group: 8, priority: true}
