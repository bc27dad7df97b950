# pmoe data prepare mnist --out shards/mnist
# pmoe sweep collage --out runs/collage
# Chowdhury et al. 2023: the samples that a two-layer CNN and two kinds of pMoE need on digit collages.
# 10 to 25 minutes on 2 CPU cores.
study:
  models:
    cnn: {base: collage-cnn}
    separate: {base: collage-separate}
    joint: {base: collage-joint}
  samples: [100, 300, 500, 700, 1000]
  seeds: 5
  target: 0.95
