# pmoe train celeba-spurious-wrn
# The dense twin of celeba-spurious-wrn-pmoe.
base: celeba-spurious-wrn-pmoe
moe: {experts: 0}
