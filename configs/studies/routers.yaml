# pmoe sweep routers --out runs/routers
# The routers on one ViT-Ti with 8 experts, beside its dense baseline. See the flops column for their costs.
base: cifar10-vit-moe
study:
  models:
    dense: {moe.experts: 0}
    expert-choice: {}
    vmoe: {moe: {router: top_k, group: 8}}
    vmoe-priority: {moe: {router: top_k, group: 8, priority: true}}
    shazeer: {moe: {router: top_k, form: shazeer, group: 8, dropless: true}}
    switch: {moe: {router: top_k, k: 1, group: 8, noise: 0, losses: {importance: 0, load: 0, switch: 0.01}}}
    loss-free: {moe: {router: top_k, group: 8, dropless: true, noise: 0, bias_rate: 0.001}}
    soft: {moe: {router: soft}}
  seeds: 3
