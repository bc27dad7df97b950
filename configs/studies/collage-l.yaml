# pmoe sweep collage-l --out runs/collage-l
# Chowdhury et al. 2023: the success map over l, the patches that an expert takes, and the training size.
study:
  models:
    separate: {base: collage-separate}
    joint: {base: collage-joint}
  grid:
    moe.capacity: [2, 4, 6, 8, 12, 16]
  samples: [100, 300, 500, 700, 1000]
  seeds: 20
  target: 0.95
