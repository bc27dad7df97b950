# pmoe train cifar10-resnet18-mixture --ranks 2
# The head is a softmax-weighted sum of 8 experts, 512-64-10 each: the "SoftMoE" of Rokah et al. 2026.
# Without the norm and the uniform first epoch, this rate can saturate the router within 20 steps.
base: cifar10-resnet18-dense
moe: {router: mixture, experts: 8, input_norm: true, uniform_steps: 350}
