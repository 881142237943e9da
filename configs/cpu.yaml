# The defaults: ten minutes on a few CPU cores, from an ImageNet MobileNetV3.
