threads: 1
device: cpu
version: 4
seed: 0
precision: fp32
compile: false
cuda_graph: true
data:
  sources: [../v1/people]
  targets: []
  height: null
  width: null
  holdout: 0.1
  validation: 0.0
  test_share: 0.3
  split_seed: 0
  labels: people
  same_camera: false
  skip_unreadable: false
  distractors: false
  combine_all: false
model:
  space:
    version: 4
    input: [64, 32]
    inputs:
    - [64, 32]
    - [48, 32]
    cuts: []
    stem:
      kind: blocks
      channels: 24
      norm: [batch]
      backbone: test_efficientnet
      cut: 0
      last_stride: 2
    stages:
    - channels: 16
      entry: none
      stride: 2
      cells:
      - block: [keep]
        operation: [skip]
        attention: [none]
        attend_to: branch
        inner: [batch]
        outer: [none]
        norm: [none]
        experts: [residual, inverted_residual]
    - channels: 24
      entry: none
      stride: 2
      cells:
      - block: [keep]
        operation: [skip]
        attention: [none]
        attend_to: branch
        inner: [batch]
        outer: [none]
        norm: [none, centre, instance, switch]
        experts: [residual, inverted_residual]
    - channels: 32
      entry: none
      stride: 2
      cells:
      - block: [keep]
        operation: [skip]
        attention: [none, channel, self_attention]
        attend_to: output
        inner: [batch]
        outer: [none]
        norm: [none, centre, instance, switch]
        experts: [residual, inverted_residual]
    head:
      channels: 16
      pool: [max, attention]
      stripes: 2
      features: 16
      relu: false
      groups: 1
      scale: false
    extra_heads: []
    towers: 1
  without: []
  width: 1.0
  backbone: null
  weights: none
init: {method: kaiming, output_method: kaiming, std: 0.02, branch_scale: 0.2, mup: false,
  mup_scale: 1.0, mup_base_width: 32}
augment: {flip: 0.5, shift: 0.0625, erase: 0.75, erase_area: 0.3, pad: 0, cameras: 0.08,
  brightness: 0.0, contrast: 0.0, saturation: 0.0, tint: 0.0}
loss:
  label_smooth: true
  retrieval: 0.5
  triplet: 0.0
  triplet_metric: cosine
  extra: {}
  balance: 0.01
  teacher: null
  distill: auto
search: {epochs: null, steps: 6, minutes: null, mode: dense, mc_iter: null, init_lmda: 2.0,
  min_lmda: 0.25, lmda_decay_step: null, lmda_decay_rate: 0.5, objective: train, logits_lr: 0.03,
  logits_warmup: 0.0, max_params: null, max_macs: null, max_latency_ms: null, max_cost: 1.2,
  latency_weight: 0.2, speedup: null}
train:
  epochs: null
  steps: 6
  minutes: null
  batch_size: 8
  instances: 4
  optimizer: muon
  lr: 0.04
  adamw_lr_ratio: 0.25
  backbone_lr_ratio: 0.5
  layer_decay: auto
  frozen: 0.0
  frozen_stem: 0.0
  weight_decay: 0.1
  keep_norms: true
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
  arch: null
  inherit: null
  start_from: null
  from_torchreid: null
  keep_start: 0.0
  adapt: false
  fold_stem: true
  widen: 1.0
starts:
  models: []
  share: 0.4
  people: 100
evaluation: {metric: cosine, min_gap_seconds: 2.0, rerank: null}
latency: {batch: 1, threads: 1, runtime: onnxruntime, int8: false}
checkpoint: {seconds: 60.0}
report: {images: false}
