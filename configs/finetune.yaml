# What `train --from` uses: small steps on whole images, so that the model keeps what it knows.
train: {epochs: 10, lr: 0.001, weight_decay: 0, low_resolution: 0}
