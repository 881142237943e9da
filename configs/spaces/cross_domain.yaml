# The `cpu` space, with a choice of instance normalisation in the stem and in each cell.
version: 1
stem: {kind: patch, channels: 32, norm: [batch, instance]}
stages:
  - channels: 32
    cells:
      - {operation: [residual, inverted_residual, skip], outer: [none, instance]}
  - channels: 64
    entry: conv
    cells:
      - &cell
        operation: [residual, inverted_residual, switch, skip]
        attention: [none, channel, self_attention]
        inner: [batch, instance]
        outer: [none, instance]
  - {channels: 128, entry: conv, cells: [*cell]}
head: {stripes: 4, features: 256}
