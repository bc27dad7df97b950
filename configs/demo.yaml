# pmoe train demo parallel.expert_ranks=2 --ranks 2
# A narrow WRN-pMoE on the embedded digits: about 97% in a minute and a half on 2 CPU cores.
data: {shards: digits, crop: 1}
model: {kind: wrn, width: 1}
moe: {experts: 4}
train: {batch_size: 64, epochs: 12, precision: fp32, compile: false}
optim: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4, warmup_steps: 30, schedule: cosine}
# On the CPU, so that two ranks run on any machine. With two GPUs, add parallel.device=cuda.
parallel: {device: cpu}
