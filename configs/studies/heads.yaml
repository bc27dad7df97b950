# pmoe sweep heads --out runs/heads
# Rokah et al. 2026: three heads of equal size on ResNet-18. Their table was made without augmentation.
data: {crop: 0, flip: false}
study:
  models:
    dense: {base: cifar10-resnet18-dense}
    mixture: {base: cifar10-resnet18-mixture}
    sparse: {base: cifar10-resnet18-sparse}
  seeds: 3
  best: true
  hessian: 1000
  inference: 256
