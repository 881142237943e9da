# A whole timm model with the global branch alone, as in Luo et al. (2019).
version: 3
input: [256, 128]
stem: {kind: timm, backbone: resnet18.a1_in1k, last_stride: 1}
head: {scale: true}
