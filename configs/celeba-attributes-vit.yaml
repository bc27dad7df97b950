# pmoe train celeba-attributes-vit
# The dense baseline of celeba-attributes-vit-moe.
base: celeba-attributes-vit-moe
moe: {experts: 0}
