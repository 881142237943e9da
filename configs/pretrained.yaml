# Searches new branches too, by AdamW, on a larger backbone. Choose it with model.backbone and model.weights.
model: {space: pretrained}
augment: {erase: 0.5}
train: {optimizer: adamw, lr: 0.002, weight_decay: 0.05, schedule: cosine, frozen: 0.03, frozen_stem: 0}
