# What `train --backbone` uses: a timm model at 256x128, with a global branch and a branch of parts.
augment: {erase: 0.5}
train: {arch: backbone, epochs: 60, optimizer: adamw, lr: 0.002, weight_decay: 0.05, schedule: cosine, frozen: 0.03}
