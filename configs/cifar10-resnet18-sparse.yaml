# pmoe train cifar10-resnet18-sparse --ranks 2
# Each image takes 2 of 8 experts, with learned noise that decays: the "SparseMoE" of Rokah et al. 2026.
base: cifar10-resnet18-mixture
moe: {router: top_k, k: 2, form: shazeer, noise_decay: true}
