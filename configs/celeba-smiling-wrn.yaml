# pmoe train celeba-smiling-wrn
# The dense twin of celeba-smiling-wrn-pmoe.
base: celeba-smiling-wrn-pmoe
moe: {experts: 0}
