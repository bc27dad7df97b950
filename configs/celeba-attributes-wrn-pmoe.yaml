# pmoe data prepare celeba --source CELEBA --out shards/celeba
# pmoe train celeba-attributes-wrn-pmoe --ranks 2
# All 40 attributes, by the WRN-pMoE of celeba-smiling-wrn-pmoe.
# AdamW, since the loss is a mean over the attributes, whose gradients would be small for that recipe's SGD.
base: celeba-smiling-wrn-pmoe
data: {task: attributes}
optim: {name: adamw, lr: 2.0e-3, weight_decay: 0.05}
