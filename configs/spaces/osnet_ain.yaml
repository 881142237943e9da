# The space of Zhou et al. (2021): four placements of instance normalisation in each of six cells.
version: 3
input: [256, 128]
stem: {kind: conv, channels: 64, norm: instance}
stages:
  - channels: 256
    cells:
      - &cell {operation: omni_scale, inner: [batch, instance], outer: [none, instance]}
      - *cell
  - {channels: 384, entry: pool, cells: [*cell, *cell]}
  - {channels: 512, entry: pool, cells: [*cell, *cell]}
head: {channels: 512, features: 512, relu: true}
