# What `adapt` uses: a short training on a site's crops, with people guessed anew as it goes.
data: {validation: 0}
augment: {erase: 0.5}
train: {backbone_lr_ratio: 1, frozen_stem: 0, adamw_lr_ratio: 0.15, adapt: true, steps: 600, lr: 0.01, keep_start: 0.6}
