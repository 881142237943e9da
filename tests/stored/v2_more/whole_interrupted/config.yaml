version: 2
seed: 0
threads: 1
device: cpu
precision: fp32
compile: false
cuda_graph: true
data:
  sources: [../v1/people]
  targets: []
  height: 64
  width: 32
  holdout: 0.1
  validation: 0.0
  test_share: 0.3
  split_seed: 0
  labels: people
  same_camera: false
  skip_unreadable: false
  distractors: false
  combine_all: false
model: {space: auto, width: 1.0, backbone: null, part_branch: true, weights: none}
init: {method: kaiming, output_method: kaiming, std: 0.02, branch_scale: 0.2, mup: false,
  mup_scale: 1.0, mup_base_width: 32}
augment: {flip: 0.5, shift: 0.0625, erase: auto, erase_area: 0.3, pad: 0, brightness: 0.0,
  contrast: 0.0, saturation: 0.0, tint: 0.0}
loss: {label_smooth: true, retrieval: 1.0, triplet: 0.0, triplet_metric: cosine, balance: 0.01,
  teacher: null, teacher_torchreid: null, distill: 1.0}
search:
  epochs: null
  steps: null
  minutes: 2.0
  batch_size: 64
  instances: 4
  optimizer: muon
  lr: 0.04
  adamw_lr_ratio: 0.15
  backbone_lr_ratio: 1.0
  layer_decay: 1.0
  frozen: 0.0
  weight_decay: 0.2
  momentum: 0.9
  beta2: 0.999
  nesterov: false
  schedule: linear
  warmup: 0.05
  milestones: []
  gamma: 0.1
  low_resolution: 1.0
  validate_every: auto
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
  time_weight: auto
  max_params: null
  max_macs: null
  max_latency_ms: null
  strategy: auto
  trials: auto
  trial_steps: auto
  workers: auto
  survey: shipped
  supernet: true
train:
  epochs: null
  steps: 6
  minutes: null
  batch_size: 8
  instances: 4
  optimizer: adamw
  lr: 0.002
  adamw_lr_ratio: 0.15
  backbone_lr_ratio: 0.5
  layer_decay: 0.9
  frozen: 0.2
  weight_decay: 0.1
  momentum: 0.9
  beta2: 0.999
  nesterov: false
  schedule: linear
  warmup: 0.05
  milestones: []
  gamma: 0.1
  low_resolution: 0.0
  validate_every: 0.0
  accumulate: 1
  recompute: false
  arch:
    version: 2
    stem:
      kind: timm
      channels: 48
      norm: [batch]
      backbone: test_efficientnet
      cut: 1
      last_stride: 1
    stages:
    - channels: 48
      entry: none
      stride: 2
      cells:
      - operation: [pointwise]
        attention: [channel]
        inner: [batch]
        outer: [none]
        experts: [residual, inverted_residual]
    head: {channels: null, pool: mean, stripes: 1, features: null, relu: false, groups: 1}
    towers: 1
    input: [64, 32]
    extra_heads:
    - {channels: 8, pool: max, stripes: 2, features: null, relu: false, groups: 2,
      scale: false, earlier: true}
  backbone: null
  inherit: null
  start_from: null
  from_torchreid: null
  adapt: false
  keep_weights: true
  widen: 1.0
  towers: 1
evaluation: {metric: cosine, min_gap_seconds: 2.0, rerank: null}
checkpoint: {seconds: 0.0}
report: {images: false}
