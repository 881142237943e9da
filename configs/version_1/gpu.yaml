# The full recipe at 256x128. At this length its score is unmeasured: see docs/results.md.
data: {height: 256, width: 128}
model: {space: gpu}
augment: {erase: 0.5, brightness: 0.1, contrast: 0.1}
search: {epochs: 30, mode: dense, lr: 0.02, weight_decay: 0.05, low_resolution: 0, logits_lr: 0.005, max_params: 2500000}
train: {epochs: 240, adamw_lr_ratio: 0.075, weight_decay: 0.05, low_resolution: 0}
