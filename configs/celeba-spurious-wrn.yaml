# pmoe train celeba-spurious-wrn
# The dense baseline of celeba-spurious-wrn-pmoe.
base: celeba-spurious-wrn-pmoe
moe: {experts: 0}
