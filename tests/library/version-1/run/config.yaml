run:
  dir: run
  seed: 0
data:
  shards: digits
  workers: 2
  cache_dir: null
  cache_gb: 20.0
  retries: 8
  task: classes
  samples: null
  test_samples: 20
  validation: 0
  grid: 4
  intensity: 0.5
  pattern_side: 8
  pattern_clusters: 16
  pattern_spread: 0.05
  class_overlap: 0.0
  distractor_overlap: 0.3
  pad_to: null
  resize: null
  crop: 0
  resized_crop: null
  flip: false
  randaugment: 0
  magnitude: 9
  mixup: 0.0
model:
  kind: examples.own_model:Mixer
  width: 10
  depth: null
  size: Ti
  dim: null
  heads: null
  patch: 14
  pool: mean
  norm_eps: 1.0e-06
  drop_path: 0.0
  recompute: false
  dropout: 0.1
  neurons: 40
  init_std: 0.1
  output: normal
  options:
    dim: 4
    blocks: 1
moe:
  router: top_k
  experts: 4
  blocks: null
  last: null
  hidden: null
  patch: 1
  kernel: 1
  shared: false
  group: 1
  capacity_factor: null
  capacity: null
  eval_capacity_factor: null
  gate: null
  renormalise: false
  k: 2
  form: vmoe
  priority: false
  dropless: false
  noise: 1.0
  noise_decay: false
  bias_rate: 0.01
  temperature: 1.0
  input_norm: false
  input_dropout: 0.0
  uniform_steps: 0
  router_std: null
  losses:
    importance: null
    load: null
    switch: null
    kl: null
    z: null
    capacity: null
train:
  batch_size: 64
  accumulate: 1
  epochs: null
  steps: 6
  init: null
  router_epochs: 0
  stop_at: 3
  precision: fp32
  compile: false
  label_smoothing: 0.0
  ema: 0.0
optim:
  name: adamw
  lr: 0.01
  momentum: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  clip: 0.0
  warmup_steps: 10
  schedule: cosine
  milestones:
  - 0.6
  - 0.8
  gamma: 0.1
parallel:
  expert_ranks: null
  zero: 0
  batch_norm: global
  device: auto
  threads: null
  timeout: 300.0
  patience: 1800.0
log:
  every: 20
  profile: null
  peak_tflops: null
eval:
  every: 0
checkpoint:
  every: 0
  minutes: 10.0
  keep: 3
