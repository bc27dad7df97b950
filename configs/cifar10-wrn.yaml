# pmoe train cifar10-wrn
# The dense baseline of cifar10-wrn-pmoe.
base: cifar10-wrn-pmoe
moe: {experts: 0}
