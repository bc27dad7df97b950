# pmoe train cifar10-vit
# The dense baseline of cifar10-vit-moe.
base: cifar10-vit-moe
moe: {experts: 0}
