# OSNet x1.0 (Zhou et al., 2019).
version: 3
stem: {kind: conv, channels: 64}
stages:
  - {channels: 256, cells: [&cell {operation: omni_scale}, *cell]}
  - {channels: 384, entry: pool, cells: [*cell, *cell]}
  - {channels: 512, entry: pool, cells: [*cell, *cell]}
head: {channels: 512, features: 512, relu: true}
