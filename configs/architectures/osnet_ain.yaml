# OSNet-AIN x1.0, the result of the search in Zhou et al. (2021).
version: 3
stem: {kind: conv, channels: 64, norm: instance}
stages:
  - {channels: 256, cells: [&instance {operation: omni_scale, inner: instance}, *instance]}
  - {channels: 384, entry: pool, cells: [&batch {operation: omni_scale}, *instance]}
  - {channels: 512, entry: pool, cells: [*instance, *batch]}
head: {channels: 512, features: 512, relu: true}
