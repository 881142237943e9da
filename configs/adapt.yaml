# What `adapt` uses: a short training on a site's crops, with people guessed anew as it goes.
data: {validation: 0}
augment: {erase: 0.5}
train: {adapt: true, steps: 600, lr: 0.01, low_resolution: 0}
