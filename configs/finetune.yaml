# What `train --from` uses: small steps, and then part of the way back, so that the model keeps what it knows.
train: {epochs: 10, instances: 2, lr: 0.003, backbone_lr_ratio: 1, adamw_lr_ratio: 0.15, weight_decay: 0, keep_start: 0.4}
