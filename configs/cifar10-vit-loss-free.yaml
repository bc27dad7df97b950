# pmoe train cifar10-vit-loss-free --ranks 2
# Top-2 balanced by a bias on the choice (DeepSeek-V3), with no balancing loss.
base: cifar10-vit-moe
moe: {router: top_k, group: 8, priority: true, bias_rate: 0.001}
