# pmoe train collage-separate
# Two experts, one for each class, take 2 patches each. The routers are fitted first, then frozen.
base: collage-cnn
model: {output: signs}
moe: {experts: 2, capacity: 2, gate: one, router_std: 0.1}
train: {router_epochs: 100}
