# Searches where to add to an ImageNet backbone. Choose it with model.backbone and model.weights.
data: {height: 256, width: 128}
model: {space: pretrained_parts}
augment: {erase: 0.5}
search: &recipe
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.05
  schedule: cosine
  low_resolution: 0
  backbone_lr_ratio: auto
  layer_decay: auto
  frozen: 0.03
train: *recipe
