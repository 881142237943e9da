# Searches where to add to an ImageNet backbone. Choose it with model.backbone and model.weights.
model: {space: pretrained}
search: {optimizer: adamw, lr: 0.003, weight_decay: 0.05, low_resolution: 0}
train: {optimizer: adamw, lr: 0.003, weight_decay: 0.05, low_resolution: 0}
