# pmoe sweep collage-experts --out runs/collage-experts
# Chowdhury et al. 2023: accuracy over E, the experts that share the 40 neurons, at fixed training sizes.
study:
  models:
    joint: {base: collage-joint}
  grid:
    moe.experts: [2, 4, 8, 20, 40]
  samples: [100, 300]
  seeds: 20
  target: 0.95
