# What `train --from` uses: small steps on whole images, so that the model keeps what it knows.
train: {backbone_lr_ratio: 1, frozen_stem: 0, adamw_lr_ratio: 0.15, epochs: 10, lr: 0.001, weight_decay: 0}
