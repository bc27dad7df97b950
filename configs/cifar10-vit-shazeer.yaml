# pmoe train cifar10-vit-shazeer --ranks 2
# Top-2 with learned noise (Shazeer et al. 2017), and no patch dropped.
base: cifar10-vit-moe
moe: {router: top_k, form: shazeer, group: 8, dropless: true}
