# PYTHONPATH=. pmoe train examples/own_model.yaml --ranks 2
# The network of own_model.py, on the embedded digits.
data: {shards: digits}
model: {kind: "examples.own_model:Mixer", patch: 7, options: {dim: 32, blocks: 2}}
moe: {experts: 4}
train: {batch_size: 64, steps: 150, precision: fp32, compile: false}
optim: {name: adamw, lr: 0.01, warmup_steps: 10, schedule: cosine}
eval: {every: 0}
