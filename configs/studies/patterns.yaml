# pmoe sweep patterns --out runs/patterns
# The data model of the theory in Chowdhury et al. 2023, which needs no files. l = 16 takes every patch.
# delta = 1 / (1 - max(class_overlap, distractor_overlap)^2), so these overlaps give 1.1, 2.0 and 5.3.
base: collage-separate
data: {shards: digits, task: patterns, pattern_side: 8, distractor_overlap: 0.3}
model: {patch: 8}
# The patterns have unit length, so the collages' rate of 0.2 would leave these runs far from converged.
optim: {lr: 30}
study:
  models:
    separate: {}
  grid:
    moe.capacity: [2, 4, 8, 16]
    data.class_overlap: [0.0, 0.7, 0.9]
  samples: [20, 40, 80, 160, 320, 640]
  seeds: 20
  target: 0.95
