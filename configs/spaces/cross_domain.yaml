# Like `cpu`, with a choice of instance normalisation in each branch, and a head that averages.
# Not in the stem or behind a shortcut: a short search takes it there, and it then costs accuracy on new cameras.
version: 3
input: [128, 64]
stem: {kind: patch, channels: 32}
stages:
  - channels: 32
    cells:
      - {operation: [residual, inverted_residual, skip], inner: [batch, instance]}
  - channels: 80
    entry: conv
    cells:
      - &cell
        operation: [residual, inverted_residual, switch, skip]
        attention: [none, channel, self_attention]
        inner: [batch, instance]
      - *cell
head: {channels: 256, stripes: 4, features: 256, groups: 4}
