# What `--backbone` trains: a whole timm model, with a branch of parts on the stage before the last.
version: 3
input: [256, 128]
stem: {kind: timm, backbone: resnet18.a1_in1k, last_stride: 1}
extra_heads: [{earlier: true, channels: 256, pool: max, stripes: 4, groups: 4}]
