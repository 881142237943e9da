# For 256x128. The last stage keeps the resolution of the one before.
version: 3
input: [256, 128]
stem: {kind: conv, channels: 48, norm: [batch, instance]}
stages:
  - channels: 48
    cells:
      - &early
        operation: [residual, inverted_residual, omni_scale, skip]
        attention: [none, channel]
        inner: [batch, instance]
      - *early
  - channels: 96
    entry: conv
    cells:
      - &late
        operation: [residual, inverted_residual, large_kernel, omni_scale, switch, skip]
        attention: [none, channel, self_attention]
        inner: [batch, instance]
        experts: [large_kernel, inverted_residual]
      - *late
  - {channels: 160, entry: conv, cells: [*late, *late]}
  - {channels: 192, entry: conv, stride: 1, cells: [*late]}
head: {stripes: 4, features: 512, groups: 4}
