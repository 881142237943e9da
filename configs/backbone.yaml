# What `train --backbone` uses: a timm model at 256x128, with a global branch and a branch of parts.
data: {height: 256, width: 128}
augment: {erase: 0.5}
train:
  epochs: 60
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.05
  schedule: cosine
  low_resolution: 0
  backbone_lr_ratio: auto
  layer_decay: auto
  frozen: 0.03
