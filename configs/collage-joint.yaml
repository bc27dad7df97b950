# pmoe train collage-joint
# Eight experts take 6 patches each, and are trained together with their routers.
base: collage-cnn
model: {init_std: 0.01}
moe: {experts: 8, capacity: 6, gate: selected, router_std: 1.0e-4}
