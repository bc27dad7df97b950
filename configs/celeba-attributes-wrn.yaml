# pmoe train celeba-attributes-wrn
# The dense baseline of celeba-attributes-wrn-pmoe.
base: celeba-attributes-wrn-pmoe
moe: {experts: 0}
