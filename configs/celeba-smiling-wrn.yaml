# pmoe train celeba-smiling-wrn
# The dense baseline of celeba-smiling-wrn-pmoe.
base: celeba-smiling-wrn-pmoe
moe: {experts: 0}
