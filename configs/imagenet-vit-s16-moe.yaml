# pmoe train imagenet-vit-s16-moe --ranks 8
# imagenet-vit-s16 with 8 experts in its last 6 blocks, routed by expert choice at the dense network's cost.
# The dense source reached 76.5%. No source gives a figure for this, and we have not run it to its end.
base: imagenet-vit-s16
moe: {experts: 8, blocks: [6, 7, 8, 9, 10, 11], capacity_factor: 1}
