# pmoe train celeba-smiling-eyeglasses-wrn
# The dense baseline of celeba-smiling-eyeglasses-wrn-pmoe.
base: celeba-smiling-eyeglasses-wrn-pmoe
moe: {experts: 0}
