# Ten minutes on a CPU with no pretrained weights: a search among our own operations.
model: {space: cpu}
search: {minutes: 2, objective: heldout, init_lmda: 5, low_resolution: 1, weight_decay: 0.2}
train: {minutes: 8, adamw_lr_ratio: 0.15, low_resolution: 0.65}
