# pmoe train imagenet-vit-s16-soft --ranks 8
# The same with Soft MoE (Puigcerver et al. 2023). Their S/16 has 128 experts, and reached 86.8% after training on
# JFT-4B; on ImageNet-1k alone there is only the dense 76.5%. We have not run this recipe to its end.
base: imagenet-vit-s16-moe
moe: {router: soft}
