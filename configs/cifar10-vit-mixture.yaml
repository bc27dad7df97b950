# pmoe train cifar10-vit-mixture --ranks 2
# Every expert sees every patch: the dense bound for the sparse routers, at 8 times an MLP's cost.
base: cifar10-vit-moe
moe: {router: mixture}
