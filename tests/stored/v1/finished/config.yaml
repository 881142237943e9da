version: 1
seed: 0
threads: 1
device: cpu
precision: fp32
compile: false
cuda_graph: true
data:
  sources: [people]
  targets: []
  height: 64
  width: 32
  holdout: 0.3
  test_share: 0.3
  split_seed: 0
  same_camera: false
  skip_unreadable: false
  distractors: false
  combine_all: false
model:
  space:
    version: 1
    stem:
      kind: patch
      channels: 8
      norm: [batch, instance]
      backbone: null
    stages:
    - channels: 8
      entry: none
      stride: 2
      cells:
      - operation: [omni_scale]
        attention: [channel]
        inner: [batch]
        outer: [instance]
        experts: [residual, inverted_residual]
      - operation: [large_kernel, skip]
        attention: [none]
        inner: [batch]
        outer: [none]
        experts: [residual, inverted_residual]
    - channels: 8
      entry: pool
      stride: 2
      cells:
      - operation: [inverted_residual]
        attention: [none]
        inner: [instance]
        outer: [none]
        experts: [residual, inverted_residual]
    - channels: 8
      entry: conv
      stride: 1
      cells:
      - operation: [switch]
        attention: [self_attention]
        inner: [batch]
        outer: [none]
        experts: [pointwise, residual]
    head: {channels: 8, pool: max, stripes: 2, features: 8, relu: false, groups: 2}
    towers: 2
  width: 1.0
  backbone: null
  weights: hub
init: {method: kaiming, output_method: kaiming, std: 0.02, branch_scale: 0.2, mup: false,
  mup_scale: 1.0, mup_base_width: 32}
augment: {flip: 0.5, shift: 0.0625, erase: 0.2, brightness: 0.0, contrast: 0.0, saturation: 0.0,
  tint: 0.0}
loss: {label_smooth: true, retrieval: 1.0, triplet: 1.0, balance: 0.01, teacher: null,
  teacher_torchreid: null, distill: 1.0}
search:
  epochs: null
  steps: 5
  minutes: null
  batch_size: 8
  instances: 4
  optimizer: muon
  lr: 0.04
  adamw_lr_ratio: 0.075
  weight_decay: 0.2
  momentum: 0.9
  beta2: 0.999
  nesterov: false
  schedule: linear
  warmup: 0.05
  milestones: []
  gamma: 0.1
  low_resolution: 1.0
  accumulate: 1
  recompute: false
  mode: sampled
  mc_iter: null
  average_draws: false
  init_lmda: 5.0
  min_lmda: 0.5
  lmda_decay_step: auto
  lmda_decay_rate: 0.5
  fixed_lmda: false
  objective: heldout
  restyle: 0.0
  logits_lr: 0.02
  logits_warmup: 0.4
  time_weight: 0.08
  max_params: null
  max_macs: null
  max_latency_ms: null
train:
  epochs: null
  steps: 5
  minutes: null
  batch_size: 8
  instances: 4
  optimizer: muon
  lr: 0.04
  adamw_lr_ratio: 0.075
  weight_decay: 0.1
  momentum: 0.9
  beta2: 0.999
  nesterov: false
  schedule: linear
  warmup: 0.05
  milestones: []
  gamma: 0.1
  low_resolution: 0.5
  accumulate: 1
  recompute: false
  arch: null
  inherit: null
  start_from: null
  keep_weights: true
  widen: 1.0
  towers: 1
evaluation: {metric: cosine, rerank: null}
checkpoint: {seconds: 60.0}
report: {images: true}
